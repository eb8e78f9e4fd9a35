"""Ids for tool calls: unique, in the shape that the template needs, and known as ours."""

import hashlib
import re
import secrets
import string
from collections.abc import Iterable

from parsers.shapes import Format

_ALPHABET = string.ascii_letters + string.digits
_CHECK = 2  # characters


def _digest(text: str, length: int) -> str:
    digest = hashlib.blake2b(text.encode(), digest_size=length).digest()
    return "".join(_ALPHABET[byte % len(_ALPHABET)] for byte in digest)


def _random(length: int) -> str:
    body = _digest(secrets.token_hex(), length - _CHECK)
    return body + _digest(body, _CHECK)


def is_ours(call_id: str) -> bool:
    """A hint for the prefix cache, and no proof: anyone can make such an id."""
    body = call_id.removeprefix("call_")
    return len(body) > _CHECK and _digest(body[:-_CHECK], _CHECK) == body[-_CHECK:]


def fitted(format: Format, call_id: str, name: str, count: int) -> str:
    """An id from history, which another server may have made, as the model would have it."""
    if format.ids == "{nine}":
        return call_id if re.fullmatch("[A-Za-z0-9]{9}", call_id) else _digest(call_id, 9)
    if "{name}" in format.ids:
        own = re.fullmatch(re.escape(format.ids.format(name=name, count="")) + "[0-9]+", call_id)
        return call_id if own else format.ids.format(name=name, count=count)
    return call_id


class CallIds:
    def __init__(self, format: Format, past: Iterable[str]) -> None:
        past = list(past)
        numbers = (found[1] for call_id in past if (found := re.search(":([0-9]{1,8})$", call_id)))
        self._pattern = format.ids
        self._first = max([len(past), *(int(number) + 1 for number in numbers)])

    def new(self, name: str, index: int) -> str:
        count = self._first + index
        return self._pattern.format(long=_random(24), nine=_random(9), name=name, count=count)
