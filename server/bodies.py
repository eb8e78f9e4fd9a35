"""Parses a request's JSON within limits, before anything else spends memory on it."""

import json
import math
from typing import Any

from parsers.cancellation import checkpoint
from server import limits
from server.conversation import well_formed
from server.errors import ApiError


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
        path.append(key)
        value[key] = _checked(item, path)
        path.pop()
    return value


def field_name(path: list[str | int]) -> str:
    name = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:60]}" for step in path)
    return name.removeprefix(".")
