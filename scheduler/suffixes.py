"""Guesses a reply's next tokens from where its last ones have appeared before.

Tokens are held as the characters of a str, so that searching is `str.rfind` and needs no index.
"""

from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

LONGEST_MATCH = 32  # beyond this, a longer match is no better evidence
REMEMBERED_TOKENS = 32_768  # of each tenant's earlier replies
REMEMBERED_TENANTS = 256
BREAK = chr(0x10FFFF)  # between texts; no vocabulary is this large


def as_text(tokens: list[int]) -> str:
    return np.array(tokens, "<u4").tobytes().decode("utf-32-le", "surrogatepass")


class Match(NamedTuple):
    """`source[at]` followed the `length` tokens that the reply now ends with."""

    source: str
    at: int
    length: int
    restart: int | None = None  # in the reply itself, what follows the end is this copy again

    @property
    def guess(self) -> int | None:
        following = self.source[self.at : self.at + 1]
        return ord(following) if following not in ("", BREAK) else None

    def advanced(self) -> "Match":
        at = self.restart if self.restart and self.at + 1 == len(self.source) else self.at + 1
        return Match(self.source, at, self.length + 1, self.restart)


def longest_match(tail: str, sources: Iterable[str]) -> Match | None:
    """Of equal matches, the latest in the first source. Each source is scanned once at most."""
    best, length = None, 0
    for source in sources:
        end = len(source) - 1
        while length < min(len(tail), LONGEST_MATCH):
            if (start := source.rfind(tail[-length - 1 :], 0, end)) < 0:
                break
            end = start + length + 1
            if source[end] != BREAK:
                length += 1
                best = Match(source, end, length)
            else:
                end -= 1
    return best


class Replies:
    """What each tenant's earlier replies said."""

    def __init__(self) -> None:
        self._texts: OrderedDict[str, str] = OrderedDict()

    def of(self, tenant: str) -> str:
        return self._texts.get(tenant, "")

    def add(self, tenant: str, text: str) -> None:
        self._texts[tenant] = (self._texts.pop(tenant, "") + text + BREAK)[-REMEMBERED_TOKENS:]
        if len(self._texts) > REMEMBERED_TENANTS:
            self._texts.popitem(last=False)
