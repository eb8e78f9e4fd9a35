"""Sends requests to the engine and their replies to the client, and stops when the client goes."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, TypeVar

from sse_starlette import EventSourceResponse
from sse_starlette.sse import SendTimeoutError
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from scheduler.client import EngineClient
from scheduler.messages import Ready
from server import limits
from server.bodies import JsonResponse
from server.conversation import Conversation
from server.dialects.responses_store import ResponseStore
from server.dialects.writer import Json, Writer
from server.errors import ApiError
from server.metrics import Metrics
from server.preparation import Asked, Prepared, Preparer
from server.prompt.language import ModelText
from server.run import Run
from server.settings import Settings

T = TypeVar("T")
SHUTTING_DOWN = "The server is shutting down."
log = logging.getLogger("reins")


class Service:
    def __init__(
        self, engine: EngineClient, model: Ready, text: ModelText, settings: Settings
    ) -> None:
        self.engine = engine
        self.model = model
        self.name = settings.names[0]
        self.settings = settings
        self.preparer = Preparer(text, model, settings)
        self.metrics = Metrics(model, lambda: engine.stats)
        self.responses = ResponseStore(limits.STORED_RESPONSE_BYTES)
        self.draining = False
        self._tokenizing = asyncio.Lock()

    @property
    def unavailable(self) -> str | None:
        return self.engine.fault or (SHUTTING_DOWN if self.draining else None)

    async def prepare(self, conversation: Conversation, asked: Asked) -> Prepared:
        self._check_room(asked.choices)
        return await asyncio.to_thread(self.preparer.chat, conversation, asked)

    async def tokenize(self, job: Callable[[], list[int]]) -> list[int]:
        """One at a time, since a text that need not fit the context can take much memory."""
        async with self._tokenizing:
            return await asyncio.to_thread(job)

    async def reply(self, http: HttpRequest, writer: Writer, stream: bool) -> Response:
        requests = [choice.request for choice in writer.choices]
        self._check_room(len(requests))
        run = Run(writer.id, requests, self.engine, self.metrics, http.state.arrived)
        headers = {"x-request-id": writer.id}
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(run.close)
            if not stream:
                return JsonResponse(
                    await _while_connected(http, _whole(run, writer)), headers=headers
                )
            # Headers leave before the first event, so a refusal must be known by now.
            await _while_connected(http, run.accepted())
            events = _events(run, writer, self.settings.keep_alive_seconds)
            return _Stream(events, headers, self.settings.grace_seconds, cleanup.pop_all().close)

    def _check_room(self, sequences: int) -> None:
        if reason := self.unavailable:
            raise ApiError(reason, status=503)
        queued = self.engine.open_requests - self.engine.stats.running
        if self.engine.open_requests and queued + sequences > self.settings.max_queue:
            message = "The queue is full. Try again shortly."
            raise ApiError(message, status=429, code="queue_full", headers={"Retry-After": "1"})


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


async def _events(run: Run, writer: Writer, patience: float) -> AsyncIterator[bytes]:
    clock = asyncio.get_running_loop().time
    try:
        yield writer.encode(writer.opening())
        sent = clock()
        async for updates in run.updates(patience):
            chunks = [chunk for update in updates for chunk in writer.record(*update)]
            unfinished = any(not choice.finish for choice in writer.choices)
            if not chunks and unfinished and clock() - sent > 0.9 * patience:
                chunks = [writer.keep_alive()]
            if chunks:
                yield writer.encode(chunks)
                sent = clock()
        yield writer.encode(writer.closing(), last=True)
    except Exception as error:  # a stream that merely stops would pass for an answer
        if not isinstance(error, ApiError):
            log.exception("A stream failed")
        known = error if isinstance(error, ApiError) else ApiError("The server failed.", status=500)
        yield writer.encode([writer.failure(known)], last=True)


async def _whole(run: Run, writer: Writer) -> Json:
    async for updates in run.updates():
        for update in updates:
            list(writer.record(*update))
    return writer.whole()


async def _while_connected(http: HttpRequest, work: Coroutine[Any, Any, T]) -> T:
    """The body has been read, so the only message left for the server to give is a disconnect."""
    task, gone = asyncio.ensure_future(work), asyncio.ensure_future(http.receive())
    try:
        await asyncio.wait([task, gone], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()
    finally:
        task.cancel()
        gone.cancel()
