"""Sends requests to the engine and their replies to the client, and stops when the client goes."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from sse_starlette import EventSourceResponse
from sse_starlette.sse import SendTimeoutError
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from scheduler.client import EngineClient
from scheduler.messages import Ready, Request, Update
from server import limits
from server.dialects.responses_store import ResponseStore
from server.dialects.writer import Writer
from server.errors import ApiError, busy
from server.lanes import Lanes
from server.metrics import Metrics
from server.preparation import Preparer
from server.prompt.language import ModelText
from server.replies import encode, json_response
from server.run import Run
from server.settings import Settings
from server.uploads import Uploads

T = TypeVar("T")
SHUTTING_DOWN = "The server is shutting down."
MANY_LOGPROBS = 500
_large_replies = ThreadPoolExecutor(1, "replies")
log = logging.getLogger("reins")


class Service:
    def __init__(
        self, engine: EngineClient, model: Ready, text: ModelText, settings: Settings
    ) -> None:
        self.engine = engine
        self.model = model
        self.name = settings.names[0]
        self.settings = settings
        self.uploads = Uploads()
        self.lanes = Lanes()
        self.preparer = Preparer(text, model, settings)
        self.metrics = Metrics(model, text, lambda: engine.stats)
        self.responses = ResponseStore(limits.STORED_RESPONSE_BYTES)
        self.draining = False
        self._ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    @property
    def unavailable(self) -> str | None:
        return self.engine.fault or (SHUTTING_DOWN if self.draining else None)

    def refused(self, error: ApiError, route: str | None = None) -> None:
        self.metrics.refusals.labels(error.reason).inc()
        fields = {"status": error.status_code, "reason": error.reason, "route": route}
        log.info("refused", extra={"fields": fields | {"detail": error.summary}})

    async def reply(self, http: HttpRequest, writer: Writer, stream: bool) -> Response:
        requests = [choice.request for choice in writer.choices]
        self._check_room(requests)
        run = Run(writer.id, requests, self.engine, self.metrics, http.state.arrived)
        headers = {"x-request-id": writer.id}
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(run.close)
            if not stream:
                return json_response(
                    await self.while_connected(http, _whole(run, writer)), 200, headers
                )
            # Headers leave before the first event, so a refusal must be known by now.
            await self.while_connected(http, run.accepted())
            refused = partial(self.refused, route=http.url.path)
            events = _events(run, writer, self.settings.keep_alive_seconds, refused)
            return _Stream(events, headers, self.settings.grace_seconds, cleanup.pop_all().close)

    async def while_connected(self, http: HttpRequest, work: Coroutine[Any, Any, T]) -> T:
        """The body has been read, so the only message left to receive is a disconnect."""
        task, gone = asyncio.ensure_future(work), asyncio.ensure_future(http.receive())
        outcomes: list[asyncio.Future[Any]] = [task, gone, self._ended]
        try:
            await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
            if task.done():
                return task.result()
            raise ClientDisconnect if gone.done() else ApiError(SHUTTING_DOWN, status=503)
        finally:
            task.cancel()
            gone.cancel()

    def end_requests(self) -> None:
        self.engine.fail_all(SHUTTING_DOWN)
        if not self._ended.done():
            self._ended.set_result(None)

    def _check_room(self, requests: list[Request]) -> None:
        """Each key has a queue of its own, and many choices may not take its last places."""
        if reason := self.unavailable:
            raise ApiError(reason, status=503)
        others, owner, sequences = self.engine.open_requests, requests[0].owner, len(requests)
        own = sum(other.owner == owner for other in others)
        queued = own - self.engine.stats.running.get(owner, 0)
        places = self.settings.max_queue
        if own and queued + sequences > (places if sequences == 1 else places - places // 8):
            raise busy("The queue is full.")
        held, asked = (sum(len(r.grammar or "") for r in group) for group in (others, requests))
        if others and asked > limits.SMALL_BYTES and held + asked > limits.HELD_GRAMMAR_BYTES:
            raise busy("Too many requests with large schemas are open.")


class _Stream(EventSourceResponse):
    def __init__(
        self,
        events: AsyncIterator[bytes],
        headers: dict[str, str],
        grace: float,
        close: Callable[[], None],
    ) -> None:
        super().__init__(
            events,
            headers=headers,
            ping=0,
            sep="\n",
            send_timeout=limits.SEND_SECONDS,
            shutdown_grace_period=grace + 1,  # by then the stream has ended in an error of its own
        )
        self._close = close

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Here and not in the generator, whose `finally` never runs if it never starts.
        try:
            await super().__call__(scope, receive, send)
        except* SendTimeoutError:
            pass
        finally:
            self._close()


async def _events(
    run: Run, writer: Writer, patience: float, refused: Callable[[ApiError], None]
) -> AsyncIterator[bytes]:
    def written(updates: list[tuple[int, Update]]) -> bytes:
        return writer.encode([chunk for update in updates for chunk in writer.record(*update)])

    clock = asyncio.get_running_loop().time
    try:
        yield writer.encode(writer.opening())
        sent = clock()
        async for updates in run.updates(patience):
            is_last = any(update.end for _, update in updates)
            events = (
                await _aside(writer, partial(written, updates)) if is_last else written(updates)
            )
            unfinished = any(not choice.finish for choice in writer.choices)
            if not events and unfinished and clock() - sent > 0.9 * patience:
                events = writer.encode([writer.keep_alive()])
            if events:
                yield events
                sent = clock()
        yield await _aside(writer, lambda: writer.encode(writer.closing(), last=True))
    except Exception as error:  # a stream that merely stops would pass for an answer
        if not isinstance(error, ApiError):
            log.exception("A stream failed")
        elif error.status_code != 500:
            refused(error)
        known = error if isinstance(error, ApiError) else ApiError("The server failed.", status=500)
        yield writer.encode([writer.failure(known)], last=True)


async def _whole(run: Run, writer: Writer) -> bytes:
    async for updates in run.updates():
        for update in updates:
            list(writer.record(*update))
    return await _aside(writer, lambda: encode(writer.whole()).encode())


async def _aside(writer: Writer, write: Callable[[], bytes]) -> bytes:
    """A reply's end may repeat all its logprobs, and many would hold up the event loop."""
    if sum(len(choice.logprobs) for choice in writer.choices) < MANY_LOGPROBS:
        return write()
    return await asyncio.get_running_loop().run_in_executor(_large_replies, write)
