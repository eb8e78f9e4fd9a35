"""Reads a call's arguments in each notation, and writes them out as one JSON object."""

import re
from collections.abc import Callable

from parsers.literals import LiteralReader, escape, json_type, to_json
from parsers.patterns import read_pattern, sees_pattern
from parsers.scanner import MalformedError, Reading, Scanner, Sink, markers
from parsers.schemas import TYPES, Schema, parameter_types
from parsers.shapes import JSON, PYTHON, Keywords, Literals, Slot, Tags

_KEYWORD = re.compile(r"[^=,()\[\]\"']*")
_STARTS = {
    "null": ("null", "None"),
    "boolean": ("true", "True", "false", "False"),
    "integer": tuple("-0123456789"),
    "number": tuple("-0123456789"),
    "array": ("[",),
    "object": ("{",),
}


class ArgumentReader:
    def __init__(self, scanner: Scanner, spell: Callable[[str], str], constrained: bool) -> None:
        self._scanner = scanner
        self._spell = spell
        self._constrained = constrained

    def read(
        self, notation: Literals | Keywords | Tags, schema: Schema, sink: Sink
    ) -> Reading[None]:
        if isinstance(notation, Tags):
            yield from self._tags(notation, schema, sink)
        elif isinstance(notation, Keywords):
            yield from self._keywords(sink)
        else:
            yield from self._scanner.blank()
            if (yield from self._scanner.peek()) != "{":
                raise MalformedError("the arguments are not an object")
            yield from self._literal(notation, sink)

    def _literal(self, notation: Literals, sink: Sink) -> Reading[None]:
        return LiteralReader(self._scanner, notation, self._spell).value(sink)

    def _keywords(self, sink: Sink) -> Reading[None]:
        scanner, lead = self._scanner, "{"
        yield from scanner.expect("(")
        yield from scanner.blank()
        while not (yield from scanner.take(")")):
            key = self._spell((yield from scanner.run(_KEYWORD))).strip()
            if not key or not (yield from scanner.take("=")):
                raise MalformedError("expected a keyword argument")
            sink(f'{lead}"{escape(key)}": ')
            yield from self._literal(PYTHON, sink)
            yield from scanner.blank()
            if not (yield from scanner.sees(")")):
                yield from scanner.expect(",")
                yield from scanner.blank()
            lead = ", "
        sink("{}" if lead == "{" else "}")

    def _tags(self, tags: Tags, schema: Schema, sink: Sink) -> Reading[None]:
        scanner, lead = self._scanner, "{"
        yield from scanner.blank()
        if tags.whole and (yield from scanner.sees(tags.whole[0] or "{")):
            yield from read_pattern(scanner, tags.whole[0])
            yield from self.read(JSON, schema, sink)
            yield from read_pattern(scanner, tags.whole[1])
            return
        while (yield from sees_pattern(scanner, tags.head)):
            head = yield from read_pattern(scanner, tags.head)
            key = self._spell(head[Slot.KEY])
            if tags.escaped_keys:
                key = key.replace("&quot;", '"').replace("&amp;", "&")
            sink(f'{lead}"{escape(key)}": ')
            if Slot.TYPE not in head:
                types = parameter_types(schema, key)
            elif head[Slot.TYPE] == (tags.flags[0] if tags.flags else "string"):
                types = {"string"}
            else:
                types = set(TYPES - {"string"})
            yield from scanner.take(tags.padding)
            yield from self._value(tags, types, sink)
            yield from scanner.blank()
            lead = ", "
        sink("{}" if lead == "{" else "}")

    def _value(self, tags: Tags, types: set[str], sink: Sink) -> Reading[None]:
        """Streams a value once its type is certain. One that may fail to convert is held."""
        scanner = self._scanner
        convertible = "string" not in types
        for start in (start for kind in types - {"string"} for start in _STARTS[kind]):
            convertible = convertible or (yield from scanner.sees(start))
        if self._constrained and types and "string" not in types:
            yield from self._literal(PYTHON, sink)
            yield from scanner.blank()
            yield from scanner.expect(tags.closer)
        elif convertible:
            parts: list[str] = []
            yield from self._raw(tags, parts.append)
            sink(_convert(self._spell("".join(parts)), types))
        else:
            sink('"')
            yield from self._raw(tags, lambda text: sink(escape(self._spell(text))))
            sink('"')

    def _raw(self, tags: Tags, sink: Sink) -> Reading[None]:
        closers = markers(tags.padding + tags.closer, tags.closer)
        closer = yield from self._scanner.until(closers, sink)
        yield from self._scanner.expect(closer or tags.closer)


def _convert(text: str, types: set[str]) -> str:
    if literal := to_json(text):
        fits = json_type(literal) in types - {"string"}
        if fits or ("string" not in types and not text.lstrip().startswith("'")):
            return literal
    return f'"{escape(text)}"'
