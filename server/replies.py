"""Writes replies as JSON."""

import json
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from starlette.responses import Response

from server.errors import ApiError

_STAND_IN = secrets.token_hex(16)


@dataclass(frozen=True)
class RawJson:
    """JSON text that is sent as it is. Reading it would round its numbers, or overflow them."""

    text: str


def encode(content: Any) -> str:
    """In ASCII but for its raw parts, because some clients split lines at U+2028 too."""
    raw: list[str] = []

    def note(value: RawJson) -> str:
        raw.append(value.text)
        return _STAND_IN

    text = json.dumps(content, separators=(",", ":"), default=note)
    first, *others = text.split(f'"{_STAND_IN}"')
    return first + "".join(map(str.__add__, raw, others))


def json_response(
    body: bytes | str, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(body, status, headers, media_type="application/json")


def error_response(error: ApiError, path: str) -> Response:
    return json_response(encode(error.for_path(path)), error.status_code, error.headers)
