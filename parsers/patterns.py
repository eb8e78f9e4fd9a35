"""Reads and writes the patterns that `shapes` describes."""

import re
from collections.abc import Mapping

from parsers.markers import SEALS
from parsers.scanner import MalformedError, Reading, Scanner, markers
from parsers.shapes import Piece, Slot, first_literal, pieces

# What may be in a tool's name: anything that no format uses to end one.
NAME_CHARACTERS = rf"""[^\s<>()\[\]{{}}"'`=,;\\{SEALS}]"""
NAME = re.compile(f"{NAME_CHARACTERS}*")


def after_first_literal(pattern: str) -> str:
    return pattern.partition(first_literal(pattern))[2]


def read_pattern(scanner: Scanner, pattern: str) -> Reading[dict[Slot, str]]:
    found: dict[Slot, str] = {}
    yield from _read(scanner, pieces(pattern), found)
    return found


def _read(scanner: Scanner, parts: tuple[Piece, ...], found: dict[Slot, str]) -> Reading[None]:
    for part, following in zip(parts, (*parts[1:], None), strict=False):
        if isinstance(part, tuple):
            if isinstance(part[0], str) and (yield from scanner.sees(part[0])):
                yield from _read(scanner, part, found)
        elif isinstance(part, str):
            yield from scanner.blank()
            yield from scanner.expect(part.lstrip())
        elif part in (Slot.LINE, Slot.GAP):
            yield from scanner.blank()
        elif part is Slot.KEY:
            text: list[str] = []
            yield from scanner.until(markers(str(following), "<"), text.append)
            found[part] = "".join(text).strip()
        else:
            yield from scanner.blank()
            word = yield from scanner.run(NAME)
            if isinstance(following, str) and following[0] in word and not following[0].isalnum():
                # A name may hold the mark that ends it, such as a colon. The last is the pattern's.
                word, mark, rest = word.rpartition(following[0])
                scanner.unread(mark + rest)
            if not word:
                raise MalformedError(f"expected a {part.name.lower()}")
            found[part] = word


def write_pattern(pattern: str, values: Mapping[Slot, str]) -> str:
    filled = {Slot.LINE: "\n", Slot.GAP: "", **values}
    parts = (part for part in pieces(pattern) if not isinstance(part, tuple))
    return "".join(part if isinstance(part, str) else filled[part] for part in parts)
