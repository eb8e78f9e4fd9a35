"""Reads stored entries into a sequence's own pages, in a thread, while other sequences run."""

import logging
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Executor
from typing import NamedTuple

from runtime.transfers import Fence, Transfers
from scheduler.tiers.saving import Entry, Saver
from scheduler.tiers.store import Store

log = logging.getLogger("reins")

LEARNING_RATE = 0.1
GRACE_SECONDS = 1  # A load gets this long, and twice the time that computing would take.


class LoadPlan(NamedTuple):
    """How far a sequence gets by loading."""

    cached: int  # where it would resume otherwise
    start: int  # the device has full pages up to here
    position: int  # where a page ends
    replayed: int  # how many tokens the stored state has yet to take in
    seconds_to_compute: float


class PrefixLoad:
    def __init__(
        self,
        plan: LoadPlan,
        entries: Sequence[Entry],
        stores: Sequence[Store],
        transfers: Transfers,
        saver: Saver,
        threads: Executor,
    ) -> None:
        self.plan = plan
        self.loaded = 0  # how many of the first entries are in place
        self.missed = False  # whether it stopped at one that is gone or damaged
        self._entries = entries
        self._stores = stores
        self._transfers = transfers
        self._saver = saver
        self._lock = threading.Lock()
        self._is_stopped = False
        self._deadline = time.monotonic() + GRACE_SECONDS + 2 * plan.seconds_to_compute
        self.future = threads.submit(self._run, transfers.fence())

    @property
    def is_whole(self) -> bool:
        return self.loaded == len(self._entries)

    @property
    def is_over(self) -> bool:
        return self.future.done() or time.monotonic() > self._deadline

    def stop(self) -> None:
        """After this it writes nothing, even if a disk that hangs has yet to answer it."""
        with self._lock:
            self._is_stopped = True
        self.future.cancel()

    @property
    def is_stuck(self) -> bool:
        return self._is_stopped and not self.future.done()

    def _run(self, fence: Fence) -> None:
        try:
            for entry in self._entries:
                if self._is_stopped or not self._load(entry, fence):
                    return
        except Exception:
            log.exception("Part of the cache could not be loaded")

    def _load(self, entry: Entry, fence: Fence) -> bool:
        size = self._transfers.size(entry.location)
        self._saver.finish_named(entry.name)
        self._saver.finish(entry.location)
        for store in self._stores:
            started = time.perf_counter()
            if entry.name in store and (data := store.get(entry.name, size)) is not None:
                with self._lock:
                    if not self._is_stopped:
                        self._transfers.write(entry.location, data, fence)
                        self.loaded += 1
                _learn(store, (time.perf_counter() - started) / size)
                return True
        self.missed = True
        return False


def _learn(store: Store, seconds_per_byte: float) -> None:
    error = min(
        max(seconds_per_byte / store.seconds_per_byte, 0.25), 4
    )  # A hiccup must not mislead.
    store.seconds_per_byte *= error**LEARNING_RATE
