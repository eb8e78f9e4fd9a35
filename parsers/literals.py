"""Reads one value in JSON, Python or Gemma notation, and writes it out as JSON while it arrives."""

import json
import re
from collections.abc import Callable

from parsers.markers import SEALS
from parsers.scanner import MalformedError, Reading, Scanner, Sink, finish, markers
from parsers.shapes import JSON, PYTHON, Literals

_WORD = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile(rf"[^:,{{}}\[\]{SEALS}]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_PYTHON_NUMBER = re.compile(
    r"(?:\+|(-))?(?=\.?[0-9])(0|[1-9][0-9]*|)(?:(\.)([0-9]*))?([eE][+-]?[0-9]+)?"
)
_PLAIN = {quote: re.compile(rf"[^{quote}\\]*") for quote in "\"'"}
_CONTROL = re.compile(r"[\x00-\x1f]")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_PYTHON_ESCAPES = {"'": "'", "a": "\a", "v": "\v", "0": "\0", "\n": ""}
_HEX_DIGITS = {"u": 4, "x": 2, "U": 8}
_CLOSERS = {"{": "}", "[": "]", "(": ")"}


def escape(text: str) -> str:
    """As it stands inside a JSON string."""
    return json.encoder.encode_basestring(text)[1:-1]


class LiteralReader:
    """JSON passes through exactly as written. The other notations get the usual spacing."""

    def __init__(self, scanner: Scanner, notation: Literals, spell: Callable[[str], str]) -> None:
        self._scanner = scanner
        self._notation = notation
        self._spell = spell
        self._verbatim = notation == JSON

    def value(self, sink: Sink) -> Reading[None]:
        scanner = self._scanner
        closers: list[str] = []  # a stack rather than recursion, so that any depth is safe
        while True:
            first = yield from self._next(sink if closers else None)
            if first in _CLOSERS and (first != "(" or self._notation.python):
                scanner.advance()
                sink("{" if first == "{" else "[")
                closers.append(_CLOSERS[first])
                more = (yield from self._next(sink)) != closers[-1]
            else:
                yield from self._scalar(first, sink)
                more = bool(closers) and (yield from self._comma(closers[-1], sink))
            while closers and not more:
                yield from scanner.expect(closers[-1])
                sink("}" if closers.pop() == "}" else "]")
                more = bool(closers) and (yield from self._comma(closers[-1], sink))
            if not closers:
                return
            if closers[-1] == "}":
                yield from self.key(sink)

    def key(self, sink: Sink) -> Reading[None]:
        """A key and its colon."""
        first = yield from self._next(sink)
        if not (yield from self._string(first, sink)):
            if not self._notation.fence and not (self._notation.python and first.isdigit()):
                raise MalformedError("expected a key")
            sink(f'"{escape((yield from self._bare_key()).strip())}"')
        yield from self._next(sink)
        yield from self._scanner.expect(":")
        sink(":" if self._verbatim else ": ")

    def _bare_key(self) -> Reading[str]:
        """It may hold colons, as og:title does. No colon ever follows a value."""
        scanner, fence = self._scanner, self._notation.fence
        parts = [(yield from scanner.run(_BARE_KEY))]
        while fence and (yield from scanner.take(":")):
            more = yield from scanner.blank()
            if not (yield from scanner.sees_any((fence, '"'))):
                more += yield from scanner.run(_BARE_KEY)
            if not (yield from scanner.sees(":")):
                scanner.unread(":" + more)
                break
            parts.append(more)
        return ":".join(parts)

    def _next(self, sink: Sink | None) -> Reading[str]:
        if (blank := (yield from self._scanner.blank())) and sink and self._verbatim:
            sink(blank)
        return (yield from self._scanner.peek())

    def _comma(self, closer: str, sink: Sink) -> Reading[bool]:
        """Whether another member follows."""
        if (yield from self._next(sink)) != ",":
            return False
        self._scanner.advance()
        if not self._verbatim and (yield from self._next(None)) == closer:
            return False
        sink("," if self._verbatim else ", ")
        return True

    def _scalar(self, first: str, sink: Sink) -> Reading[None]:
        if (yield from self._string(first, sink)):
            return
        word = yield from self._scanner.run(_WORD)
        if not self._verbatim:
            word = _PYTHON_WORDS.get(word, word)
            if number := _PYTHON_NUMBER.fullmatch(word):
                sign, whole, point, fraction, exponent = number.groups("")
                word = sign + (whole or "0") + (point and "." + (fraction or "0")) + exponent
        if word not in ("true", "false", "null") and not _NUMBER.fullmatch(word):
            raise MalformedError("expected a value")
        sink(word)

    def _string(self, first: str, sink: Sink) -> Reading[bool]:
        """False if no string starts here."""
        scanner, fence = self._scanner, self._notation.fence
        if fence and (yield from scanner.take(fence)):
            sink('"')
            yield from scanner.until(markers(fence), lambda text: sink(escape(self._spell(text))))
            yield from scanner.expect(fence)
        elif first == '"' or (first == "'" and self._notation.python):
            scanner.advance()
            sink('"')
            yield from self._quoted(first, sink)
        else:
            return False
        sink('"')
        return True

    def _quoted(self, quote: str, sink: Sink) -> Reading[None]:
        scanner, valid = self._scanner, True
        closer = quote
        if self._notation.python and (yield from scanner.take(quote * 2)):
            closer = quote * 3

        def plain(text: str) -> None:
            nonlocal valid
            valid = valid and not (self._verbatim and _CONTROL.search(text))
            sink(escape(self._spell(text)))

        # A fault is raised only after the closing quote, so that recovery starts outside a string.
        while True:
            yield from scanner.stream(_PLAIN[quote], plain)
            if (yield from scanner.take(closer)):
                break
            if not (character := (yield from scanner.peek())):
                raise MalformedError("a string never ends")
            scanner.advance()
            escaped = (yield from self._escape()) if character == "\\" else escape(quote)
            valid = valid and escaped is not None
            sink(escaped or "")
        if not valid:
            raise MalformedError("a string has a bad escape or a raw control character")

    def _escape(self) -> Reading[str | None]:
        """What follows a backslash, as JSON. None if it is invalid."""
        scanner, python = self._scanner, self._notation.python
        letter = yield from scanner.peek()
        if not letter or letter not in '"\\/bfnrtu' + ("xU" + "".join(_PYTHON_ESCAPES)) * python:
            return "\\\\" if python else None  # Python keeps the backslash of an unknown escape
        scanner.advance()
        if letter not in _HEX_DIGITS:
            return escape(_PYTHON_ESCAPES[letter]) if letter in _PYTHON_ESCAPES else f"\\{letter}"
        digits = ""
        while len(digits) < _HEX_DIGITS[letter]:
            digit = yield from scanner.peek()
            if not digit or digit not in "0123456789abcdefABCDEF":
                return None
            scanner.advance()
            digits += digit
        if letter == "u":
            return f"\\u{digits}"
        return json.dumps(chr(int(digits, 16)))[1:-1] if int(digits, 16) <= 0x10FFFF else None


def to_json(text: str) -> str | None:
    """A whole JSON or Python literal as JSON, or None if the text is anything else."""
    scanner = Scanner(text.strip(), ended=True)
    parts: list[str] = []
    try:
        finish(LiteralReader(scanner, PYTHON, str).value(parts.append))
    except MalformedError:
        return None
    return None if finish(scanner.peek()) else "".join(parts)


def json_type(literal: str) -> str:
    """The JSON Schema type of a valid JSON text."""
    kinds = {
        "{": "object",
        "[": "array",
        '"': "string",
        "t": "boolean",
        "f": "boolean",
        "n": "null",
    }
    return kinds.get(literal[0]) or ("integer" if literal.lstrip("-").isdigit() else "number")
