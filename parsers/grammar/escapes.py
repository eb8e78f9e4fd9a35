"""Rewrites a regex over characters as one over a JSON string's text, with its escapes.

llguidance's own strings take no \\u escape under a pattern but a control character's. A model that
begins to write \\u00fc for ü is then made to finish it as \\u0000.
"""

from functools import cache, lru_cache
from json.encoder import encode_basestring

import regex
from llguidance import regex_to_lark

HEX = "[0-9a-fA-F]"
SURROGATE_PAIR = rf"\\u[dD][89abAB]{HEX}{{2}}\\u[dD][c-fC-F]{HEX}{{2}}"
_OPERATORS = frozenset("()|*+?^${}")
_SHORT_ESCAPES = '"\\\b\f\n\r\t'
_WIDE = regex.compile(r"^\.$|\[:?\^|\\[pPuxsSDW]|[^\x00-\x7f]")


def is_wide(piece: str) -> bool:
    """Whether a piece of a regex may match a character beyond ASCII."""
    return bool(_WIDE.search(piece))


@lru_cache(maxsize=1024)
def with_escapes(piece: str) -> str:
    """`piece` is an operator, or matches one character. Raises regex.error if it is neither."""
    if piece in _OPERATORS:
        return piece
    run = regex.compile(f"(?:{regex_to_lark(piece, 'dw')})+", regex.VERSION1)
    short = (encode_basestring(c)[1:-1] for c in _SHORT_ESCAPES if run.fullmatch(c))
    escapes = list(map(regex.escape, short))
    if is_wide(piece):
        matched = bytearray(0x10000)
        for start, end in ((0x80, 0xD800), (0xE000, 0x10000)):
            for found in run.finditer(_basic_plane(), start, end):
                matched[found.start() : found.end()] = b"\1" * len(found[0])
        if any(matched):
            escapes.append(r"\\u" + _hex_numbers(bytes(matched)))
        if run.fullmatch("\U00010000\U0001f600\U0010ffff"):
            escapes.append(SURROGATE_PAIR)
    if not escapes:
        return piece
    raw = r"[^\n]" if piece == "." else piece
    return "(?:" + "|".join([rf'[{raw}&&[^"\\\x00-\x1f]]', *escapes]) + ")"


@cache
def _basic_plane() -> str:
    return "".join(map(chr, range(0x10000)))


def _hex_numbers(matched: bytes, digits: int = 4) -> str:
    """A regex for the positions at which `matched` holds a one, as hex numbers in either case."""
    if 0 not in matched:
        return HEX * digits
    size = len(matched) // 16
    firsts_by_rest: dict[str, str] = {}
    for first in range(16):
        if 1 in (part := matched[first * size : (first + 1) * size]):
            rest = _hex_numbers(part, digits - 1)
            firsts_by_rest[rest] = firsts_by_rest.get(rest, "") + f"{first:x}{first:X}"
    return "(?:" + "|".join(f"[{firsts}]{rest}" for rest, firsts in firsts_by_rest.items()) + ")"
