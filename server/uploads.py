"""Receives a request's body within limits of size, time and memory."""

import asyncio
import zlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.requests import Request

from server import limits
from server.errors import ApiError, busy

_ENCODINGS = ("identity", "gzip", "x-gzip", "deflate")


class Uploads:
    def __init__(self) -> None:
        self._held = 0  # bytes, of all the bodies that are not yet prepared

    @asynccontextmanager
    async def body(self, http: Request) -> AsyncIterator[bytes]:
        """As it was sent. It counts against the server's memory until the block ends."""
        _check_size(int(http.headers.get("content-length", 0)))
        chunks, size = [], 0
        try:
            try:
                async with asyncio.timeout(limits.BODY_SECONDS):
                    async for chunk in http.stream():
                        chunks.append(chunk)
                        size += len(chunk)
                        self._held += len(chunk)
                        _check_size(size)
                        if self._held > limits.HELD_BODY_BYTES and size > limits.SMALL_BYTES:
                            raise busy("Too many large requests are waiting.")
            except TimeoutError:
                message = f"The body took over {limits.BODY_SECONDS} seconds to arrive."
                raise ApiError(message, status=408) from None
            body = b"".join(chunks)
            chunks.clear()
            yield body
        finally:
            self._held -= size


def decompressed(body: bytes, encoding: str) -> bytes:
    """`encoding` is the request's Content-Encoding."""
    encoding = encoding.strip().lower() or "identity"
    if encoding not in _ENCODINGS:
        raise ApiError(
            f"`Content-Encoding` must be gzip or deflate, and not {encoding!r:.50}.",
            status=415,
            headers={"Accept-Encoding": "gzip, deflate"},
        )
    if encoding == "identity" and body.startswith(b"\x1f\x8b"):
        raise ApiError("The body is gzip, but has no `Content-Encoding: gzip` header.")
    if encoding == "identity":
        return body
    inflater = zlib.decompressobj(32 + zlib.MAX_WBITS)  # This takes either header.
    try:
        plain = inflater.decompress(body, limits.BODY_BYTES + 1)
    except zlib.error as error:
        raise ApiError(f"The body is not valid {encoding}: {error}.") from None
    _check_size(len(plain))
    if not inflater.eof or inflater.unused_data:
        raise ApiError(f"The body is not one whole {encoding} stream.")
    return plain


def _check_size(size: int) -> None:
    if size > limits.BODY_BYTES:
        raise ApiError(f"The body is larger than {limits.BODY_BYTES} bytes.", status=413)
