"""Reads a request's JSON within limits, before anything else spends memory on it."""

import asyncio
import json
import math
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute

from server import limits
from server.conversation import well_formed
from server.errors import ApiError

IN_A_THREAD = 50_000  # bytes


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return json.dumps(content, separators=(",", ":")).encode()


class JsonRoute(APIRoute):
    """Takes every body for JSON, because `curl -d` calls it a form."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handler(request: Request) -> Response:
            headers = [
                header for header in request.scope["headers"] if header[0] != b"content-type"
            ]
            request.scope["headers"] = [*headers, (b"content-type", b"application/json")]
            return await handle(_JsonRequest(request.scope, request.receive))

        return handler


class _JsonRequest(Request):
    _read: bytes | None = None

    async def body(self) -> bytes:
        if self._read is None:
            _check_size(int(self.headers.get("content-length", 0)))
            body = bytearray()
            try:
                async with asyncio.timeout(limits.BODY_SECONDS):
                    async for chunk in self.stream():
                        body += chunk
                        _check_size(len(body))
            except TimeoutError:
                raise ApiError(
                    f"The body took over {limits.BODY_SECONDS} seconds to arrive.", status=408
                ) from None
            self._read = bytes(body)
        return self._read

    async def json(self) -> Any:
        body = await self.body()
        return await asyncio.to_thread(parse, body) if len(body) > IN_A_THREAD else parse(body)


def _check_size(size: int) -> None:
    if size > limits.BODY_BYTES:
        raise ApiError(f"The body is larger than {limits.BODY_BYTES} bytes.", status=413)


def parse(body: bytes) -> dict[str, Any]:
    if _may_have_too_many_values(body):
        raise ApiError(f"The body has more than {limits.JSON_VALUES} JSON values.", status=413)
    try:
        value = json.loads(body)
    except RecursionError:
        raise ApiError(f"The body's JSON is nested more than {limits.JSON_DEPTH} deep.") from None
    except ValueError as error:
        raise ApiError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise ApiError("The body must be a JSON object.")
    return _checked(value, [])


def _may_have_too_many_values(body: bytes) -> bool:
    """Counts the punctuation outside strings, without building a single value."""
    if sum(map(body.count, (b",", b"[", b"{"))) <= limits.JSON_VALUES:
        return False
    bare = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    if bare.count(b'"') > 4 * limits.JSON_VALUES:
        return True
    outside = b"".join(bare.split(b'"')[::2])
    return sum(map(outside.count, (b",", b"[", b"{"))) > limits.JSON_VALUES


def _checked(value: Any, path: list[str | int]) -> Any:
    """The value, with each lone surrogate in it replaced."""
    if isinstance(value, str):
        return well_formed(value)
    if isinstance(value, float) and not math.isfinite(value):
        raise ApiError(f"`{field_name(path)}` must be a finite number.", field_name(path))
    if not isinstance(value, dict | list):
        return value
    if len(path) >= limits.JSON_DEPTH:
        name = field_name(path[:4])
        raise ApiError(f"`{name}` is nested more than {limits.JSON_DEPTH} deep.", name)
    if isinstance(value, dict) and not all(map(str.isascii, value)):
        value = {well_formed(key): item for key, item in value.items()}
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        path.append(key)
        value[key] = _checked(item, path)
        path.pop()
    return value


def field_name(path: list[str | int]) -> str:
    name = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:60]}" for step in path)
    return name.removeprefix(".")
