"""The grammar of a frame of calls, from its opener to whatever may follow it."""

from collections.abc import Sequence
from dataclasses import dataclass

from parsers.grammar.calls import CallGrammar
from parsers.grammar.lark import ANYTHING, BLANK, Lark, Text, either, quote
from parsers.grammar.tags import takes_frame_closer
from parsers.schemas import Answer, Tool
from parsers.shapes import JSON, Envelope, Format, Frame, Named, Routing, Slot


@dataclass(frozen=True)
class Demands:
    tools: Sequence[Tool] = ()  # those that may be called
    required: bool = False
    parallel: bool = True
    answer: Answer | None = None


class FrameGrammar:
    """Each method returns a rule. `then` is the rule for the rest of the reply."""

    def __init__(self, lark: Lark, format: Format, demands: Demands) -> None:
        self._lark = lark
        self._format = format
        self._demands = demands
        self.calls = {tool.name: CallGrammar(lark, tool) for tool in demands.tools}
        self.names = {Slot.NAME: either(map(quote, self.calls))}
        self.ending = lark.rule(f"BLANK {self.pattern(format.wrapping.after)}")

    def pattern(self, pattern: str) -> str:
        return self._lark.join(*self._lark.pattern(pattern, self.names))

    def bare_calls(self, frame: Frame, then: str) -> str:
        """With no opener, text is a call from where it has named a tool in a call's shape."""
        lark, body = self._lark, frame.bodies[0]
        lead: list[str] = [BLANK if frame.only_first else ANYTHING]
        if isinstance(body, Envelope):
            lead += [quote("["), BLANK] if frame.only_first else []
            closing = f"{lark.lexeme(BLANK, quote(']'))}?" if then == self.ending else ""
        elif frame.listed:
            lead += [quote("["), BLANK]
            closing = self._list_end(frame, self._call(frame))
        else:
            closing = f"({self.pattern(body.tail)})? ({self.pattern(f'·{frame.closer}')})?"
        triggers = [t for call in self.calls.values() for t in call.rules(body, frame).triggers]
        if triggers and not isinstance(token := triggers[0].text[0], Text):
            # Every call begins with this token, so free text need not carry an item for each tool.
            calls = (f"{lark.join(*t.text[1:])} {t.rest}" for t in triggers)
            return f"{lark.join(*lead, token)} {lark.rule(*calls)} {closing} {then}"
        calls = (f"{lark.join(*lead, *t.text, lazy=True)} {t.rest}" for t in triggers)
        return f"{lark.rule(*calls)} {closing} {then}"

    def opening(self, frame: Frame) -> str:
        lead = self._lark.pattern(self._format.wrapping.before_call, self.names)
        return self._lark.join(*lead, *self._lark.literal(frame.opener))

    def forced_frame(self, frame: Frame) -> str:
        """After the opener: this frame, and then only more like it."""
        lark = self._lark
        if not self._demands.parallel or not frame.opener:
            return self.frame(frame, self.ending)
        then = lark.reserve()
        rule = self.frame(frame, then)
        closer = f"({lark.join(*lark.literal(frame.closer))})?" if self._format.messages else ""
        lark.define(then, [self.ending, f"BLANK {closer} {self.opening(frame)} {rule}"])
        return rule

    def routed_calls(self, routing: Routing, start: str) -> str:
        lark, messages, frame = self._lark, self._format.messages, self._format.frames[0]
        assert messages
        ways = []
        for name, call in self.calls.items():
            values = {Slot.NAME: quote(name)}
            headers = (lark.join(*lark.pattern(header, values)) for header in routing.call_headers)
            opener = lark.join(BLANK, *lark.literal(frame.opener), BLANK) if frame.opener else ""
            ways.append(
                f"{lark.rule(*headers)} {opener} {call.rules(frame.bodies[0], frame).whole}"
            )
        more = [f"{self.pattern(messages.between)} {start}"] * self._demands.parallel
        closer = lark.join(BLANK, *lark.literal(frame.closer))
        return f"{lark.rule(*ways)} (BLANK | {closer} {lark.rule(self.ending, *more)})"

    def _call(self, frame: Frame, envelopes: bool | None = None) -> str:
        bodies = [b for b in frame.bodies if envelopes in (None, isinstance(b, Envelope))]
        calls = self.calls.values()
        return self._lark.rule(*(c.rules(body, frame).whole for body in bodies for c in calls))

    def _list_end(self, frame: Frame, call: str) -> str:
        comma = self._lark.lexeme(BLANK, '","', BLANK)
        more = f"({comma} {call})* " * self._demands.parallel
        is_json = isinstance(frame.bodies[0], Envelope) and frame.bodies[0].literals == JSON
        trailing = "" if is_json or len(frame.bodies) > 1 else f"{comma}? "
        return f"{more}{trailing}{self._lark.lexeme(BLANK, quote(']'))}"

    def frame(self, frame: Frame, then: str) -> str:
        """After the opener. The reply may end once a call is complete, without its end tags."""
        lark, demands, first = self._lark, self._demands, frame.bodies[0]
        call = self._call(frame)
        tail = self.pattern(first.tail) if isinstance(first, Named) and first.tail else ""
        inside = [call] if not frame.listed or isinstance(first, Envelope) else []
        if frame.separator is not None and demands.parallel:
            # A named call begins with its own whitespace.
            separator = "" if isinstance(first, Named) else self.pattern(frame.separator)
            inside = [f"{call} ({tail} {separator} {call})*"]
        if frame.listed or (not frame.closer and len(frame.bodies) > 1):
            item = self._call(frame, None if frame.listed else True)
            bracket = lark.lexeme(quote("["), BLANK)
            inside.append(f"{bracket} {item} {self._list_end(frame, item)}")
            if not demands.required and demands.answer is None:
                inside.append(f"{bracket} {lark.lexeme(BLANK, quote(']'))}")
        # A message's end is `then`'s to read.
        closes = frame.closer and not self._format.messages and not takes_frame_closer(first, frame)
        closer = lark.join(BLANK, *lark.literal(frame.closer)) if closes else ""
        return lark.rule(f"BLANK {lark.rule(*inside)} (BLANK | {tail} ({closer} {then})?)")
