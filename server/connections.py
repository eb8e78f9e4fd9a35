"""uvicorn's HTTP protocol, with what it lacks: limits on a request's head, and `Upgrade: h2c`."""

import asyncio
from collections.abc import Callable
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from server import limits
from server.errors import ApiError

_TOO_LARGE = f"The headers are larger than {limits.HEAD_BYTES} bytes."


class Connection(HttpToolsProtocol):
    def __init__(self, refused: Callable[[ApiError], None], **settings: Any) -> None:
        super().__init__(**settings)
        self._refused = refused
        self._deadline: asyncio.TimerHandle | None = None  # for the next request's head
        self._head_bytes = 0

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._await_head()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        if self.cycle is None or self.cycle.response_complete:
            self._await_head()
        try:
            self._feed(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            is_large = self._head_bytes > limits.HEAD_BYTES
            self.send_400_response(_TOO_LARGE if is_large else "The request is not valid HTTP/1.1.")
            return
        if self._head_bytes:  # The head goes on, and the parser keeps it all.
            # Some of a read may be the last request's body, so no one read is enough to refuse.
            self._head_bytes += min(len(data), limits.HEAD_BYTES // 2)
            if self._head_bytes > limits.HEAD_BYTES:
                self.send_400_response(_TOO_LARGE)

    def _feed(self, data: bytes) -> None:
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            # The parser takes the body for another protocol. Java's client offers HTTP/2 this way
            # and a server may decline, so the request is read again without the offer.
            lines = [b"%s %s HTTP/1.1" % (self.parser.get_method(), self.url)]
            lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
            self.parser = httptools.HttpRequestParser(self)
            self.parser.feed_data(b"\r\n".join([*lines, b"", data[upgrade.args[0] :]]))

    def _should_upgrade(self) -> bool:
        """This keeps uvicorn from starting on a request that `_feed` is about to read again."""
        return True

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_bytes = 1

    def on_headers_complete(self) -> None:
        self._stop_waiting()
        self._head_bytes = len(self.url) + sum(len(name + value) for name, value in self.headers)
        if self._head_bytes > limits.HEAD_BYTES:
            raise ValueError(_TOO_LARGE)  # This stops the parser.
        self._head_bytes = 0
        super().on_headers_complete()

    def send_400_response(self, msg: str) -> None:
        self._refused(ApiError(msg, code="invalid_http"))
        super().send_400_response(msg)

    def _await_head(self) -> None:
        if not self._deadline:
            self._deadline = self.loop.call_later(limits.HEAD_SECONDS, self._time_out)

    def _time_out(self) -> None:
        if self._head_bytes:  # A connection that was opened and never used is no request.
            message = f"The headers took over {limits.HEAD_SECONDS} seconds to arrive."
            self._refused(ApiError(message, status=408))
        self.transport.close()

    def _stop_waiting(self) -> None:
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None
