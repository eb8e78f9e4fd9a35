"""Reads arguments that are written as tagged raw values.

A value may hold its own closing tag, as source code about XML does. So that tag ends a value only
where the frame goes on from it. `parsers/grammar/tags.py` follows the same rule.
"""

from collections.abc import Callable

from parsers.literals import LiteralReader, escape
from parsers.markers import SEAL
from parsers.patterns import after_first_literal, read_pattern
from parsers.raw import read_raw
from parsers.scanner import MalformedError, Reading, Scanner, Sink, markers
from parsers.schemas import TYPES
from parsers.schemas.parameters import Parameters, ValueSchema
from parsers.shapes import PYTHON, Frame, Named, Slot, Tags, first_literal

_STRING = {"type": "string"}
_NOT_A_STRING = {"type": sorted(TYPES - {"string"})}


def followers(body: Named, frame: Frame) -> tuple[str, ...]:
    """What may follow a value: the next one's tag, the call's end, or the frame's closer."""
    assert isinstance(body.arguments, Tags)
    texts = first_literal(body.arguments.head), first_literal(body.end), frame.closer
    return tuple(filter(None, texts))


def end_followers(body: Named, frame: Frame) -> tuple[str, ...]:
    """What may follow the call's end. Empty if that end is never taken for a part of a value."""
    assert isinstance(body.arguments, Tags)
    end = first_literal(body.end)
    is_text = end and not SEAL.search(end + body.arguments.closer)
    if not is_text or after_first_literal(body.end) or not frame.opener or not frame.closer:
        return ()
    separator = first_literal(frame.separator or "")
    heads = map(first_literal, (body.tail, body.head, body.arguments.head))
    return tuple(filter(None, (frame.closer, frame.opener, separator, *heads)))


class TagReader:
    def __init__(
        self, scanner: Scanner, spell: Callable[[str], str], guided: bool, body: Named, frame: Frame
    ) -> None:
        assert isinstance(body.arguments, Tags)
        self._scanner = scanner
        self._spell = spell
        self._guided = guided
        self._tags = body.arguments
        self._followers = followers(body, frame)
        self._end_followers = end_followers(body, frame)
        self._end = first_literal(body.end)
        self._frame_opener = frame.opener

    def read(self, parameters: Parameters, sink: Sink) -> Reading[None]:
        """Stops before the call's end."""
        scanner, tags = self._scanner, self._tags
        keys: set[str] = set()
        while (yield from self._opens_another(parameters, keys)):
            head = yield from read_pattern(scanner, after_first_literal(tags.head))
            key = self._spell(head[Slot.KEY])
            if tags.escaped_keys:
                key = key.replace("&quot;", '"').replace("&amp;", "&")
            sink(f'{", " if keys else "{"}"{escape(key)}": ')
            keys.add(key)
            schema = parameters.member(key)
            if Slot.TYPE in head:
                is_string = head[Slot.TYPE] == (tags.flags[0] if tags.flags else "string")
                schema = ValueSchema(_STRING if is_string else _NOT_A_STRING, True)
            yield from scanner.take(tags.padding)
            yield from self._value(schema, sink)
        sink("}" if keys else "{}")

    def _opens_another(self, parameters: Parameters, keys: set[str]) -> Reading[bool]:
        """Takes the start of the next value's tag, if one comes.

        A grammar cannot bar the wrong follower, which is a value's text until its last character.
        It makes the model write the right one straight after, so the wrong one is passed over here.
        """
        scanner = self._scanner
        opener, *ends = self._followers
        yield from scanner.blank()
        if self._guided:
            # A call may end too soon with its own end, the frame's closer, or both.
            premature = [*ends[1:], *ends] if parameters.lacks_required(keys) else ends[1:]
            for end in premature:
                if (yield from scanner.take(end)):
                    yield from scanner.blank()
        if not (yield from scanner.take(opener)):
            return False
        if not self._guided:
            return True
        yield from scanner.blank()
        return bool((yield from scanner.peek())) and not (yield from scanner.sees_any(ends))

    def _value(self, schema: ValueSchema, sink: Sink) -> Reading[None]:
        scanner, tags = self._scanner, self._tags
        if self._guided and schema.types and "string" not in schema.types:
            yield from LiteralReader(scanner, PYTHON, self._spell).value(sink)
            yield from scanner.blank()
            yield from scanner.expect(tags.closer)
        else:
            yield from read_raw(scanner, schema, self._text, sink)

    def _text(self, sink: Sink) -> Reading[None]:
        scanner, tags = self._scanner, self._tags
        endings = [tags.padding + tags.closer, tags.closer]
        if tags.quotes and (yield from scanner.take(tags.quotes[0])):
            endings.append(tags.quotes[1] + tags.closer)
        padding = ""  # was read as a gap, and belongs to the value unless the next closer ends it
        while ending := (yield from scanner.until(markers(*endings), self._spelled(sink))):
            scanner.advance(len(ending))
            gap = yield from scanner.blank()
            if quoted := (yield from self._quoted_end()):
                gap += self._spell(quoted)
            elif not (yield from scanner.peek()) or (yield from scanner.sees_any(self._followers)):
                return
            text = padding + self._spell(ending) + gap
            is_padded = gap.endswith(tags.padding) and (yield from scanner.sees(tags.closer))
            padding = tags.padding if is_padded else ""
            sink(text.removesuffix(padding))
        raise MalformedError(f"expected {tags.closer}")

    def _quoted_end(self) -> Reading[str]:
        """Takes the call's end and the text after it, if the value goes on to another closing tag.

        A model may also have left its frame open and gone on in words, so that text is held.
        """
        scanner = self._scanner
        if not self._end_followers or not (yield from scanner.take(self._end)):
            return ""
        parts = [self._end, (yield from scanner.blank())]
        if not (yield from scanner.sees_any(self._end_followers)):
            wanted = markers(self._tags.closer, self._frame_opener)
            if (yield from scanner.until(wanted, parts.append)) == self._tags.closer:
                return "".join(parts)
        scanner.unread("".join(parts))
        return ""

    def _spelled(self, sink: Sink) -> Sink:
        return lambda text: sink(self._spell(text))
