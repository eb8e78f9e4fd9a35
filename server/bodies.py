"""Parses a request's JSON within limits, before anything else spends memory on it."""

import json
import math
from typing import Any

from parsers.cancellation import checkpoint
from server import limits
from server.conversation import SLICE, well_formed
from server.errors import ApiError


def parse(body: bytes) -> dict[str, Any]:
    _check_counts(body)
    try:
        text = body.decode(json.detect_encoding(body), "surrogatepass")
        checkpoint()
        value = json.loads(text)
    except RecursionError:
        raise ApiError(f"The body's JSON is nested more than {limits.JSON_DEPTH} deep.") from None
    except ValueError as error:
        # Python's advice on an integer that is too long is not for the client.
        raise ApiError(f"The body is not valid JSON: {str(error).partition(';')[0]}.") from None
    if not isinstance(value, dict):
        raise ApiError("The body must be a JSON object.")
    return _checked(value, [])


def _check_counts(body: bytes) -> None:
    """Counts the punctuation outside strings, without building a single value."""
    if len(body) <= limits.JSON_VALUES and body.count(b"{") <= limits.JSON_OBJECTS:
        return
    objects = values = 0
    in_string, pending = False, b""
    for start in range(0, len(body), SLICE):
        checkpoint()
        bare = (pending + body[start : start + SLICE]).replace(b"\\\\", b"").replace(b'\\"', b"")
        pending = b"\\" if bare.endswith(b"\\") else b""
        runs = bare.split(b'"')
        outside = b"".join(runs[in_string::2])
        in_string ^= len(runs) % 2 == 0
        objects += outside.count(b"{")
        values += sum(map(outside.count, (b",", b"[", b"{")))
        if values > limits.JSON_VALUES:
            raise ApiError(f"The body has more than {limits.JSON_VALUES} JSON values.", status=413)
        if objects > limits.JSON_OBJECTS:
            raise ApiError(
                f"The body has more than {limits.JSON_OBJECTS} JSON objects.", status=413
            )
    checkpoint()


def _checked(value: Any, path: list[str | int]) -> Any:
    """The value, with each lone surrogate in it replaced."""
    if isinstance(value, str):
        return well_formed(value)
    if isinstance(value, float) and not math.isfinite(value):
        name, summary = field_name(path), "A number is not finite."
        raise ApiError(f"`{name}` must be a finite number.", name, summary=summary)
    if not isinstance(value, dict | list):
        return value
    if len(path) >= limits.JSON_DEPTH:
        name, fault = field_name(path[:4]), f"is nested more than {limits.JSON_DEPTH} deep."
        raise ApiError(f"`{name}` {fault}", name, summary=f"A value {fault}")
    checkpoint()
    if isinstance(value, dict) and not all(map(str.isascii, value)):
        value = {well_formed(key): item for key, item in value.items()}
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if type(item) is int or (type(item) is str and item.isascii()):
            continue
        path.append(key)
        value[key] = _checked(item, path)
        path.pop()
    return value


def field_name(path: list[str | int]) -> str:
    name = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:60]}" for step in path)
    return name.removeprefix(".")
