"""Reads the calls in one frame."""

import json
import re
from collections.abc import Callable, Mapping

from parsers.arguments import ArgumentReader
from parsers.events import CallArguments, CallEnd, CallStart, Event, Rejected
from parsers.literals import LiteralReader, json_type, to_json
from parsers.markers import SEAL
from parsers.patterns import read_pattern, write_pattern
from parsers.scanner import MalformedError, Reading, Scanner, markers
from parsers.schemas import Schema
from parsers.schemas.parameters import Parameters
from parsers.shapes import (
    Body,
    Envelope,
    Frame,
    Keywords,
    Literals,
    Named,
    Slot,
    Tags,
    first_literal,
)
from parsers.tags import followers

EXTRA_KEYS = ("id", "type", "tool_call_id")

_STRING_BODY = re.compile(r'[^"\\]*')


class FrameReader:
    """Raises MalformedError, with the scanner at the fault, for a frame that it cannot read."""

    def __init__(
        self,
        scanner: Scanner,
        tools: Mapping[str, Schema] | None,
        spell: Callable[[str], str],
        emit: Callable[[Event], None],
        guided: bool,
    ) -> None:
        self.cut = False  # the text ended at a limit, and not by the model's choice
        self.in_object = False  # the call being read has quoted strings
        self.started = 0  # calls whose name has gone out
        self._scanner = scanner
        self._tools = tools
        self._spell = spell
        self._emit = emit
        self._guided = guided
        self._arguments = ArgumentReader(scanner, spell, guided)
        self._bare = False
        self._name: str | None = None
        self._live = False
        self._written: list[str] = []
        self._unsent = ""

    @property
    def committed(self) -> bool:
        """Whether a frame that has no opener and has gone bad is too far along to be text."""
        return self._live and (self.cut or self._guided or not self.in_object)

    def read(self, frame: Frame, recipient: str = "") -> Reading[None]:
        """Starts after the opener. The scanner's tape is restarted after each call."""
        scanner = self._scanner
        self._bare = not frame.opener and not recipient
        self._live = self.in_object = False
        yield from scanner.blank()
        envelopes = any(isinstance(body, Envelope) and not body.exact for body in frame.bodies)
        if (frame.listed or envelopes) and (yield from scanner.take("[")):
            yield from self._list(frame)
        else:
            yield from self._call(frame, recipient)
            while frame.separator is not None and (yield from self._another(frame)):
                yield from self._call(frame, recipient)
        if frame.closer:
            yield from scanner.blank()
            yield from scanner.take(frame.closer)

    def skip(self, ends: tuple[str, ...]) -> Reading[None]:
        """Passes over the rest of a malformed frame, up to one of `ends` outside a string."""
        scanner = self._scanner
        wanted = markers(*ends, '"') if self.in_object else markers(*ends)
        while (yield from scanner.until(wanted, len)) == '"':
            scanner.advance()
            yield from scanner.stream(_STRING_BODY, len)
            while (yield from scanner.take("\\")):
                scanner.advance(len((yield from scanner.peek())))
                yield from scanner.stream(_STRING_BODY, len)
            yield from scanner.take('"')

    def _list(self, frame: Frame) -> Reading[None]:
        scanner = self._scanner
        yield from scanner.blank()
        if not self._bare and (yield from scanner.take("]")):
            return
        while True:
            yield from self._call(frame, "")
            yield from scanner.blank()
            comma = yield from scanner.take(",")
            yield from scanner.blank()
            if (yield from scanner.take("]")) or not (yield from scanner.peek()):
                return
            if not comma and frame.closer and (yield from scanner.sees(frame.closer)):
                return
            if not comma:
                raise MalformedError("expected , or ]")

    def _another(self, frame: Frame) -> Reading[bool]:
        scanner = self._scanner
        if self._bare and isinstance(frame.bodies[0], Named):
            return False  # Each such call is found by its own marker.
        passed = yield from scanner.blank()
        if self._bare:
            if (yield from scanner.take(";")):
                passed += ";" + (yield from scanner.blank())
            if (yield from scanner.sees("{")):
                return True
            scanner.unread(passed if (yield from scanner.peek()) else "")
            return False
        if not (yield from scanner.peek()) or (yield from scanner.sees(frame.closer)):
            return False
        yield from scanner.take(write_pattern(frame.separator or "", {}).strip())
        yield from scanner.blank()
        return (yield from self._choose(frame)) is not None

    def _choose(self, frame: Frame) -> Reading[Body | None]:
        brace = (yield from self._scanner.peek()) == "{"
        for body in frame.bodies:
            if isinstance(body, Envelope):
                if brace:
                    return body
            elif literal := first_literal(body.head):
                if (yield from self._scanner.sees(literal)):
                    return body
            elif not body.head or not brace:
                return body
        return None

    def _call(self, frame: Frame, recipient: str) -> Reading[None]:
        self._name, self._written, self._unsent, self.in_object = None, [], "", False
        body = yield from self._choose(frame)
        if body is None:
            raise MalformedError("expected a call")
        if isinstance(body, Envelope):
            yield from self._envelope(body)
        else:
            yield from self._named(body, frame, recipient)
        self._end(self._name or "")
        if isinstance(body, Named):
            yield from self._tail(body.tail)

    def _end(self, name: str) -> None:
        text = self._spell(self._scanner.stop_tape())
        self._scanner.start_tape()
        if not self._live:
            self._emit(Rejected(f"no tool is called {name!r:.200}", text))
        elif fault := self._fault(name):
            self._emit(Rejected(f"the arguments do not fit {name}: {fault}", text))
        else:
            if self._unsent:
                self._emit(CallArguments(self.started - 1, self._unsent))
            self._emit(CallEnd(self.started - 1))
        self._live = False

    def _named(self, body: Named, frame: Frame, recipient: str) -> Reading[None]:
        scanner, notation = self._scanner, body.arguments
        name = (yield from read_pattern(scanner, body.head)).get(Slot.NAME, recipient)
        if isinstance(notation, Keywords) and not (yield from scanner.sees("(")):
            raise MalformedError("expected (")
        if self._bare and isinstance(notation, Tags) and not SEAL.search(body.head):
            # An answer may well quote a call's first tag, so the second must follow.
            yield from scanner.blank()
            if not (yield from scanner.sees_any(followers(body, frame))):
                raise MalformedError("not a call")
        self._start(name)
        self.in_object = isinstance(notation, Literals) and not notation.fence
        yield from self._arguments.read(body, frame, self._parameters(name), self._write)
        yield from read_pattern(scanner, body.end)
        # Tags with no end of their own are whole only if the frame closes, or the model stops.
        if isinstance(notation, Tags) and not body.end:
            closed = yield from scanner.sees(frame.closer)
            if not closed and (self.cut or (yield from scanner.peek())):
                raise MalformedError(f"expected {frame.closer}")

    def _tail(self, pattern: str) -> Reading[None]:
        for literal in pattern.replace(Slot.GAP.value, " ").split():
            yield from self._scanner.blank()
            yield from self._scanner.take(literal)

    def _envelope(self, body: Envelope) -> Reading[None]:
        scanner = self._scanner
        reader = LiteralReader(scanner, body.literals, self._spell)
        name: str | None = None
        has_arguments, self.in_object = False, True
        keys: list[str] = []
        scanner.advance()
        while True:
            parts: list[str] = []
            yield from reader.key(parts.append)
            key = json.loads("".join(parts).rstrip(": \t\r\n"))
            if (key in body.argument_keys or not body.name_keys) and not has_arguments:
                name = name if body.name_keys else key
                # With no opener, the grammar knows a call only in its usual shape. A call in
                # any other is held until it is whole, since it may yet turn out to be text.
                is_usual = keys[-1:] != ["type"] and not {"id", "tool_call_id"} & {*keys}
                shown = name if is_usual or not self._bare else None
                yield from self._envelope_arguments(body, reader, shown)
                has_arguments = True
            elif self._bare and key not in body.name_keys + EXTRA_KEYS and not has_arguments:
                raise MalformedError("not a call")
            else:
                parts = []
                yield from reader.value(parts.append)
                if key in body.name_keys and name is None:
                    name = self._read_name("".join(parts))
            keys.append(key)
            yield from scanner.blank()
            comma = yield from scanner.take(",")
            yield from scanner.blank()
            if not comma or (body.literals.python and (yield from scanner.sees("}"))):
                break
        yield from scanner.expect("}")
        if name is None or not (has_arguments or not (body.exact or self._bare)):
            raise MalformedError("a call needs a name and arguments")
        if not has_arguments:
            self._write("{}")
        if self._name is None:
            if self._declared(name) and self._fault(name):
                raise MalformedError("not a call")
            self._start(name)

    def _read_name(self, literal: str) -> str:
        if json_type(literal) != "string":
            raise MalformedError("the name is not a string")
        name: str = json.loads(literal)
        # With no opener, {"name": ...} may yet be an ordinary answer, unless it names no tool.
        if not self._bare or not self._declared(name):
            self._start(name)
        return name

    def _envelope_arguments(
        self, body: Envelope, reader: LiteralReader, name: str | None
    ) -> Reading[None]:
        yield from self._scanner.blank()
        is_object = (yield from self._scanner.peek()) == "{"
        parts: list[str] = []
        if not is_object:
            yield from reader.value(parts.append)
            literal = "".join(parts)
            if json_type(literal) == "string":  # small models copy the API's habit
                literal = to_json(json.loads(literal) or "{}") or literal
            if body.exact or json_type(literal) not in ("object", "null"):
                raise MalformedError("the arguments are not an object")
            parts = ["{}" if literal == "null" else literal]
        if name is not None and self._name is None:
            self._start(name)
        yield from reader.value(self._write) if is_object else ()
        self._write("".join(parts))

    def _declared(self, name: str) -> bool:
        return name in self._tools if self._tools is not None else name.isprintable() and bool(name)

    def _parameters(self, name: str) -> Parameters:
        return Parameters((self._tools or {}).get(name, True))

    def _fault(self, name: str) -> str | None:
        return self._parameters(name).fault("".join(self._written)) if self._guided else None

    def _start(self, name: str) -> None:
        self._name, self._live = name, self._declared(name)
        if self._live:
            self._emit(CallStart(self.started, name))
            self.started += 1
            self._send("".join(self._written))
        elif self._bare:
            raise MalformedError("not a call")

    def _write(self, text: str) -> None:
        if self._guided or not self._live:
            self._written.append(text)
        if self._live and text:
            self._send(text)

    def _send(self, text: str) -> None:
        """A closing brace waits, so that a call that fails its check is never streamed whole."""
        text = self._unsent + text
        shown = text.removesuffix("}")
        self._unsent = text[len(shown) :]
        if shown:
            self._emit(CallArguments(self.started - 1, shown))
