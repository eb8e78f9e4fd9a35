"""Text that arrives in pieces, read as if it were all there.

Each reading method is a generator that yields when it has to wait for more. So the readers built
on them are ordinary top-down code, and cannot depend on where the pieces were cut.
"""

import re
from collections.abc import Callable, Generator, Iterable
from functools import lru_cache
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]
Sink: TypeAlias = Callable[[str], object]

_BLANK = re.compile(r"[ \t\r\n]*")


class MalformedError(Exception):
    """The model's text is not what the format allows here."""


class Markers:
    """Strings to search for. The leftmost wins, and of those the longest."""

    def __init__(self, markers: Iterable[str]) -> None:
        self._by_initial: dict[str, list[str]] = {}
        for marker in sorted(filter(None, markers), key=len, reverse=True):
            self._by_initial.setdefault(marker[0], []).append(marker)
        self._initials = re.compile("|".join(map(re.escape, self._by_initial)) or "(?!)")

    def find(self, text: str, start: int, ended: bool) -> tuple[int, str | None]:
        """Where a marker is, or else where the text stops being certain to hold none."""
        while found := self._initials.search(text, start):
            at = found.start()
            for marker in self._by_initial[text[at]]:
                if text.startswith(marker, at):
                    return at, marker
                if not ended and len(text) - at < len(marker) and marker.startswith(text[at:]):
                    return at, None
            start = at + 1
        return len(text), None


@lru_cache(maxsize=512)
def markers(*strings: str) -> Markers:
    return Markers(strings)


class Scanner:
    def __init__(self, text: str = "", *, ended: bool = False) -> None:
        self.ended = ended
        self._text = text
        self._at = 0
        self._tape: list[str] | None = None
        self._taped = 0

    def add(self, text: str) -> None:
        if self._tape is not None:
            self._tape.append(self._text[self._taped : self._at])
        self._text, self._at, self._taped = self._text[self._at :] + text, 0, 0

    def start_tape(self) -> None:
        self._tape, self._taped = [], self._at

    def stop_tape(self) -> str:
        """All that was read since `start_tape`."""
        tape, self._tape = self._tape or [], None
        return "".join(tape) + self._text[self._taped : self._at]

    def unread(self, text: str) -> None:
        """`text` is what was read last. It comes off the tape too."""
        self.add("")
        self._text = text + self._text
        count = len(text)
        while count and self._tape:
            piece = self._tape.pop()
            if len(piece) > count:
                self._tape.append(piece[:-count])
            count -= min(count, len(piece))

    def advance(self, count: int = 1) -> None:
        self._at += count

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def sees(self, literal: str) -> Reading[bool]:
        while not self._text.startswith(literal, self._at):
            if self.ended or not literal.startswith(self._text[self._at : self._at + len(literal)]):
                return False
            yield
        return True

    def sees_any(self, literals: Iterable[str]) -> Reading[bool]:
        for literal in literals:
            if (yield from self.sees(literal)):
                return True
        return False

    def take(self, literal: str) -> Reading[bool]:
        if seen := (yield from self.sees(literal)):
            self._at += len(literal)
        return seen

    def expect(self, literal: str) -> Reading[None]:
        if not (yield from self.take(literal)):
            raise MalformedError(f"expected {literal}")

    def stream(self, run: re.Pattern[str], sink: Sink) -> Reading[None]:
        """Reads the longest run of a class of characters."""
        while True:
            if (found := run.match(self._text, self._at)) and found.end() > self._at:
                self._at = found.end()
                sink(found.group())
            if self._at < len(self._text) or self.ended:
                return
            yield

    def run(self, run: re.Pattern[str]) -> Reading[str]:
        parts: list[str] = []
        yield from self.stream(run, parts.append)
        return "".join(parts)

    def blank(self) -> Reading[str]:
        return (yield from self.run(_BLANK))

    def until(self, wanted: Markers, sink: Sink) -> Reading[str | None]:
        """Reads up to a marker and returns it, still unread. None means the end of the text."""
        while True:
            at, marker = wanted.find(self._text, self._at, self.ended)
            if at > self._at:
                text, self._at = self._text[self._at : at], at
                sink(text)
            if marker or self.ended:
                return marker
            yield


def finish(reading: Reading[T]) -> T:
    """The result of a reading whose scanner has ended, and which therefore never waits."""
    try:
        next(reading)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise RuntimeError("a reader waited on text that had ended")
