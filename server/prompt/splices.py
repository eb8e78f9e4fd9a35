"""Marks that pass through a template inside a name, and are dealt with once it has rendered."""

import re
import secrets
from collections.abc import Iterable

from parsers.shapes import Format
from parsers.transitions import bare_starts
from parsers.writer import write_preamble

_SECRET = f"Z{secrets.token_hex(8).upper()}Z"
MARK = re.compile(rf"{_SECRET}(P?\d*){_SECRET}")


def mark(label: object = "") -> str:
    return f"{_SECRET}{label}{_SECRET}"


def has_marks(text: str, marks: Iterable[str]) -> bool:
    return {*marks} <= {found[0] for found in MARK.finditer(text)}


class Splices:
    """Puts back the words before a turn's calls, which some templates drop or move."""

    def __init__(self, format: Format) -> None:
        self._format = format
        self._preambles: dict[str, str] = {}

    def preamble(self, text: str) -> str:
        """Returns the mark to add to the name of the turn's first call."""
        label = f"P{len(self._preambles)}"
        self._preambles[label] = write_preamble(self._format, text)
        return mark(label)

    def apply(self, rendered: str) -> str:
        """Also removes every other mark."""
        if _SECRET not in rendered:
            return rendered
        *marked, last = MARK.split(rendered)
        pieces: list[str] = []
        for text, label in zip(marked[::2], marked[1::2], strict=True):
            start = self._call_start(text) if label in self._preambles else 0
            pieces += text[:start], self._preambles.pop(label, ""), text[start:]
        return "".join(pieces) + last

    def _call_start(self, text: str) -> int:
        """Where the call begins whose name ends this text."""
        if messages := self._format.messages:
            return len(text) - len(text.rpartition(messages.own_start)[2])
        frames = self._format.frames
        starts = [frame.opener for frame in frames if frame.opener] or bare_starts(frames[0])[:1]
        return max(0, *map(text.rfind, starts))
