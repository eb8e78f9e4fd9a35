"""Reads arguments that are written as nested elements, each named by its key."""

from collections.abc import Callable

from parsers.literals import escape
from parsers.raw import read_raw
from parsers.scanner import MalformedError, Reading, Scanner, Sink, markers
from parsers.schemas.parameters import ValueSchema
from parsers.shapes import Elements

DEEPEST = 64  # This reader recurses.
_EMPTY = {"string": '""', "array": "[]", "object": "{}", "null": "null"}


class ElementReader:
    def __init__(self, scanner: Scanner, spell: Callable[[str], str], elements: Elements) -> None:
        self._scanner = scanner
        self._spell = spell
        self._elements = elements
        self._closer = f"{elements.opener}/"

    def read(self, schema: ValueSchema, sink: Sink, depth: int = 0) -> Reading[None]:
        """Reads the elements of an object or an array, up to the closing tag that follows them."""
        if depth > DEEPEST:
            raise MalformedError(f"the elements are nested more than {DEEPEST} deep")
        count, is_array = 0, False
        while (yield from self._sees_child()):
            self._scanner.advance(len(self._elements.opener))
            key = yield from self._name()
            if not count:
                may_be_array = depth > 0 and ("array" in schema.types or not schema.types)
                is_array = may_be_array and key == self._elements.item
            sink(", " if count else "[" if is_array else "{")
            if not is_array:
                sink(f'"{escape(key)}": ')
            yield from self._value(
                schema.item(count) if is_array else schema.member(key), sink, depth
            )
            yield from self._scanner.expect(self._closer)
            yield from self._name()
            yield from self._scanner.blank()
            count += 1
        sink("]" if is_array else "}" if count else "{}")

    def _value(self, schema: ValueSchema, sink: Sink, depth: int) -> Reading[None]:
        if schema.types and "string" not in schema.types:
            yield from self._scanner.blank()
        if (yield from self._sees_child()):
            yield from self.read(schema, sink, depth + 1)
        elif (yield from self._scanner.sees(self._closer)):
            fitting = (text for text in _EMPTY.values() if schema.fits(text))
            sink(next(fitting, '""'))
        else:
            yield from read_raw(self._scanner, schema, self._text, sink)

    def _sees_child(self) -> Reading[bool]:
        closes = yield from self._scanner.sees(self._closer)
        return not closes and (yield from self._scanner.sees(self._elements.opener))

    def _name(self) -> Reading[str]:
        parts: list[str] = []
        yield from self._scanner.until(markers(">"), parts.append)
        yield from self._scanner.expect(">")
        return self._spell("".join(parts))

    def _text(self, sink: Sink) -> Reading[None]:
        wanted = markers(self._elements.opener)
        if not (yield from self._scanner.until(wanted, lambda text: sink(self._spell(text)))):
            raise MalformedError(f"expected {self._closer}")
