"""Reads a call's arguments in each notation, and writes them out as one JSON object."""

import re
from collections.abc import Callable

from parsers.elements import ElementReader
from parsers.literals import LiteralReader, escape
from parsers.patterns import read_pattern
from parsers.scanner import MalformedError, Reading, Scanner, Sink
from parsers.schemas.parameters import Parameters
from parsers.shapes import JSON, PYTHON, Elements, Frame, Keywords, Literals, Named, Tags
from parsers.tags import TagReader

_KEYWORD = re.compile(r"[^=,()\[\]\"']*")


class ArgumentReader:
    def __init__(self, scanner: Scanner, spell: Callable[[str], str], guided: bool) -> None:
        self._scanner = scanner
        self._spell = spell
        self._guided = guided

    def read(self, body: Named, frame: Frame, schema: Parameters, sink: Sink) -> Reading[None]:
        scanner, notation = self._scanner, body.arguments
        yield from scanner.blank()
        match notation:
            case Tags(whole=(before, after)) if (yield from scanner.sees(before or "{")):
                yield from read_pattern(scanner, before)
                yield from self._object(JSON, sink)
                yield from read_pattern(scanner, after)
            case Tags():
                reader = TagReader(scanner, self._spell, self._guided, body, frame)
                yield from reader.read(schema, sink)
            case Elements():
                yield from ElementReader(scanner, self._spell, notation).read(schema, sink)
            case Keywords():
                yield from self._keywords(sink)
            case Literals():
                yield from self._object(notation, sink)

    def _object(self, notation: Literals, sink: Sink) -> Reading[None]:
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
