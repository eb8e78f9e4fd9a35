"""The incremental parser: text in, events out, for every format, streamed or whole."""

import re
from collections.abc import Mapping
from functools import partial

from parsers.events import CallArguments, Content, Event, Reasoning, Rejected
from parsers.frames import FrameReader
from parsers.markers import SEAL, MarkerTokens, tags
from parsers.patterns import NAME_CHARACTERS, write_pattern
from parsers.scanner import MalformedError, Reading, Scanner, markers
from parsers.schemas import Schema
from parsers.shapes import Format, Frame, Routing
from parsers.transitions import Phase, Target, bare_starts, thought_openings, transitions

PIECE = 2048  # the scanner copies its unread text now and then, so it is kept short
RESCAN = 256  # a false start is read again only if it is this short, which keeps time linear


class Parser:
    """`format` is sealed by `tokens`. `tools` maps names to schemas in normal form: None accepts
    any name, and with no tools nothing is read as a call. `guided` says that a grammar guides the
    text, and then a call counts only if it fits its schema. With `structured`, the answer has a
    grammar of its own, inside which only tokens count as markers.
    """

    def __init__(
        self,
        format: Format,
        tools: Mapping[str, Schema] | None = None,
        phase: Phase | None = None,
        *,
        tokens: MarkerTokens | None = None,
        guided: bool = False,
        structured: bool = False,
    ) -> None:
        self.phase = phase or (Phase.HEADER if format.messages else Phase.CONTENT)
        self._format = format
        self._calls = tools is None or bool(tools)
        self._table = transitions(format, self._calls)
        self._spell = (tokens or MarkerTokens()).spell
        self._structured = structured
        self._openings = thought_openings(format)
        self._quotable = "".join(self._openings)
        self._scanner = Scanner()
        self._events: list[Event] = []
        self._frames = FrameReader(self._scanner, tools, self._spell, self._emit, guided)
        self._reading = self._read()

    def feed(self, text: str) -> list[Event]:
        for start in range(0, len(text), PIECE):
            self._scanner.add(text[start : start + PIECE])
            next(self._reading)
        events, self._events = self._events, []
        return events

    def finish(self, *, cut: bool = False) -> list[Event]:
        """`cut` says that a limit ended the text, so what looks complete may not be."""
        self._scanner.ended, self._frames.cut = True, cut
        next(self._reading, None)
        return self.feed("")

    def _emit(self, event: Event) -> None:
        last = self._events[-1] if self._events else None
        if isinstance(event, CallArguments) and isinstance(last, CallArguments):
            last.text += event.text
        else:
            self._events.append(event)

    def _say(self, phase: Phase, text: str) -> None:
        if not text.isascii():
            as_text = phase is Phase.THINKING or not self._calls
            if not as_text:
                text = SEAL.sub(lambda seal: seal[0] if seal[0] in self._quotable else "", text)
            text = self._spell(text)
        if text:
            self._emit(Reasoning(text) if phase is Phase.THINKING else Content(text))

    def _read(self) -> Reading[None]:
        target: Target | None = yield from self._start()
        first = True
        while target is not None:
            if isinstance(target, Frame):
                self.phase = Phase.CALL
                calls = self._frames.started
                target = self.phase = yield from self._frame(target)
                if self._frames.started > calls:
                    target = yield from self._thought_or_answer()
            else:
                self.phase = target
                target = yield from (
                    self._header(first) if target is Phase.HEADER else self._text()
                )
            first = False

    def _start(self) -> Reading[Target]:
        phase = self.phase
        if phase is Phase.CONTENT:
            phase = yield from self._thought_or_answer()
        for frame in self._format.frames if self._calls and phase is Phase.CONTENT else ():
            if frame.only_first:
                self._say(phase, (yield from self._scanner.blank()))
                heading = write_pattern(self._format.wrapping.before_answer, {})
                if heading and (yield from self._scanner.take(heading)):
                    break
                if (yield from self._scanner.sees_any(bare_starts(frame))):
                    return frame
        return phase

    def _thought_or_answer(self) -> Reading[Phase]:
        if self._openings:
            self._say(Phase.CONTENT, (yield from self._scanner.blank()))
        for marker, phase in self._openings.items():
            if (yield from self._scanner.take(marker)):
                return phase
        return Phase.CONTENT

    def _text(self) -> Reading[Target | None]:
        scanner, edges = self._scanner, self._table[self.phase]
        if self._structured and self.phase is Phase.CONTENT:
            self._say(self.phase, (yield from scanner.blank()))
            if not (yield from scanner.sees_any(edges)):
                edges = {marker: edges[marker] for marker in edges if SEAL.search(marker)}
        found = yield from scanner.until(markers(*edges), partial(self._say, self.phase))
        return (found and self._cross(found, edges[found])) or None

    def _cross(self, marker: str, target: Target) -> Target:
        """A frame reads its own opener."""
        if isinstance(target, Phase):
            self._scanner.advance(len(marker))
        return target

    def _header(self, first: bool) -> Reading[Target | None]:
        messages, edges = self._format.messages, self._table[Phase.HEADER]
        assert messages
        parts: list[str] = []
        marker = yield from self._scanner.until(markers(*edges), parts.append)
        header = self._spell("".join(parts))
        if messages.routing and marker == messages.routing.end:
            self._scanner.advance(len(marker))
            return (yield from self._route(header, messages.routing))
        # A model that writes no header at all has still said something.
        unframed = marker is None or marker in messages.ends + messages.starts
        routing = messages.routing
        is_header = routing and (tags(header) or header.lstrip().startswith(routing.addressing))
        if first and unframed and not is_header:
            for dropped in self._format.dropped:
                header = header.replace(self._spell(dropped), "")
            self._say(Phase.CONTENT, header)
        return (marker and self._cross(marker, edges[marker])) or None

    def _route(self, header: str, routing: Routing) -> Reading[Target]:
        found = re.search(f"{re.escape(routing.addressing)}({NAME_CHARACTERS}+)", header)
        recipient = found.group(1) if found else routing.user
        aside = self._spell(routing.aside.removesuffix(routing.end)).strip()
        is_aside = bool(aside) and header.endswith(aside) and recipient in aside
        if recipient in (routing.user, routing.thought) or is_aside or not self._calls:
            is_thought = routing.thought in re.findall(r"\w+", header)
            return Phase.THINKING if is_thought else Phase.CONTENT
        self.phase = Phase.CALL
        if not recipient.startswith(routing.prefix):
            return (yield from self._frame(Frame("", ()), recipient))
        name = recipient.removeprefix(routing.prefix)
        return (yield from self._frame(self._format.frames[0], name or recipient))

    def _frame(self, frame: Frame, recipient: str = "") -> Reading[Phase]:
        scanner, frames = self._scanner, self._frames
        started = frames.started
        scanner.start_tape()
        try:
            yield from scanner.blank()
            yield from scanner.expect(frame.opener)
            if not frame.bodies:
                frames.in_object = False
                raise MalformedError("the API has no place for this kind of call")
            yield from frames.read(frame, recipient)
            scanner.stop_tape()
        except MalformedError as error:
            if frame.opener or recipient or frames.committed:
                yield from self._reject(frame, str(error))
            else:
                text = scanner.stop_tape()
                kept = 1 if len(text) <= RESCAN and frames.started == started else len(text)
                self._say(Phase.CONTENT, text[:kept])
                scanner.unread(text[kept:])
        return Phase.CONTENT

    def _reject(self, frame: Frame, reason: str) -> Reading[None]:
        messages = self._format.messages
        ends = messages.ends if messages else (frame.closer, frame.opener)
        yield from self._frames.skip(ends)
        if self._frames.cut and not (yield from self._scanner.peek()):
            reason = "it was cut off by the token limit"
        yield from self._scanner.take(frame.closer)
        self._emit(Rejected(self._spell(reason), self._spell(self._scanner.stop_tape())))
