"""Runs the work that a request needs before the engine, in threads, so that heavy requests delay
neither the event loop nor light ones.

Threads share the GIL, so more of them would only slow each other. There are two lanes of one job
each. A job that is not huge starts in the quick lane. If it is not done soon it moves to the slow
lane, and if it has to queue for that, it is stopped and starts again. So it must be safe to repeat.
"""

import asyncio
import gc
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from typing import Generic, TypeVar

from parsers.cancellation import Cancelled, on_checkpoint
from scheduler.memory import Trimmer
from server import limits
from server.errors import ApiError

T = TypeVar("T")

QUICK_SECONDS = 0.15
QUICK_BYTES = 6 << 20  # A larger body could not be done in that time, and two would hog the GIL.
STOPPING_SECONDS = 0.25  # how long a lane waits for a stopped job to reach its next checkpoint
LONG_GAP_SECONDS = 0.015
THREADS = 8  # two for the lanes, and the rest for jobs that are slow to stop


class Lanes:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(THREADS, "lanes")
        self._quick = _FairLock()
        self._slow = asyncio.Lock()
        # A key queues for the slow lane with one job at a time, so keys take turns.
        self._owners: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._slow_jobs = 0
        self._trimmer = Trimmer()

    async def run(self, work: Callable[[], T], size: int, owner: str) -> T:
        """`size` is the body's, or a guess at it. Cancelling this call stops the work."""
        job = None
        async with AsyncExitStack() as slow_lane:
            if size <= QUICK_BYTES:
                async with self._quick.turn(owner, size):
                    job = _Job(work, self._threads)
                    if await job.wait(QUICK_SECONDS):
                        return job.result()
                    if self._slow_jobs:
                        if await job.stop():
                            return job.result()
                        job = None
            await slow_lane.enter_async_context(self._slow_turn(owner))
            job = job or _Job(work, self._threads)
            if await job.wait(limits.PREPARATION_SECONDS):
                return job.result()
            await job.stop()
        raise ApiError(f"The request takes over {limits.PREPARATION_SECONDS} seconds to prepare.")

    @asynccontextmanager
    async def _slow_turn(self, owner: str) -> AsyncIterator[None]:
        self._slow_jobs += 1
        try:
            async with self._owners[owner], self._slow:
                with _without_full_collections():
                    yield
        finally:
            self._slow_jobs -= 1
            self._threads.submit(self._trimmer.trim_if_grown)


@contextmanager
def _without_full_collections() -> Iterator[None]:
    """A full collection would hold the GIL while it walks a million objects about to be freed."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, 1 << 30)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)
        if gc.get_count()[2] > old:
            gc.collect()


class _Job(Generic[T]):
    def __init__(self, work: Callable[[], T], threads: ThreadPoolExecutor) -> None:
        self._cancelled = False
        self._checked = time.perf_counter()
        self._future = asyncio.get_running_loop().run_in_executor(threads, self._run, work)

    async def wait(self, seconds: float) -> bool:
        """Whether the job has finished."""
        try:
            await asyncio.wait([self._future], timeout=seconds)
        except asyncio.CancelledError:
            await self.stop()
            raise
        return self._future.done()

    async def stop(self) -> bool:
        """Whether the job finished before it could be stopped."""
        self._cancelled = True
        await asyncio.wait([self._future], timeout=STOPPING_SECONDS)
        return not self._future.cancel() and not isinstance(self._future.result(), Cancelled)

    def result(self) -> T:
        if isinstance(outcome := self._future.result(), BaseException):
            raise outcome
        return outcome

    def _checkpoint(self) -> None:
        if self._cancelled:
            raise Cancelled
        # A long gap was a native call that kept the GIL. The event loop needs time to catch up.
        if (gap := time.perf_counter() - self._checked) > LONG_GAP_SECONDS:
            time.sleep(min(gap, 0.1))
        self._checked = time.perf_counter()

    def _run(self, work: Callable[[], T]) -> T | BaseException:
        on_checkpoint.set(self._checkpoint)
        try:
            return work()
        except (ApiError, Cancelled) as error:
            # Its frames would keep all that the job has built alive, and it needs none of them.
            error.__context__ = error.__cause__ = None
            return error.with_traceback(None)
        except BaseException as error:  # A panic in a Rust library is no Exception.
            failure = RuntimeError("A request could not be prepared")
            failure.__cause__ = error
            return failure


class _FairLock:
    """It goes to the key that has held it least, and to that key's smallest request, which is
    likely to be its quickest.
    """

    def __init__(self) -> None:
        self._waiting: dict[asyncio.Future[None], tuple[str, int]] = {}
        self._seconds: dict[str, float] = defaultdict(float)  # since it was last free
        self._held = False

    @asynccontextmanager
    async def turn(self, owner: str, size: int) -> AsyncIterator[None]:
        granted: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting[granted] = owner, size
        self._grant()
        try:
            await granted
            started = time.monotonic()
            try:
                yield
            finally:
                self._seconds[owner] += time.monotonic() - started
        finally:
            del self._waiting[granted]
            self._held = self._held and granted.cancelled()
            self._grant()

    def _grant(self) -> None:
        if self._held:
            return
        waiting = {
            f: (self._seconds[o], size) for f, (o, size) in self._waiting.items() if not f.done()
        }
        if waiting:
            self._held = True
            min(waiting, key=waiting.__getitem__).set_result(None)
        else:
            self._seconds.clear()
