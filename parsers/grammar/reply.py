"""The grammar of a whole reply: free text and thought, valid calls, or an answer in JSON."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache

from parsers.grammar.calls import CallGrammar, about, relaxer
from parsers.grammar.lark import ANYTHING, BLANK, Lark, either, quote
from parsers.grammar.values import Order, ValueGrammar
from parsers.markers import SEAL, MarkerTokens
from parsers.schemas import Schema, SchemaError, Tool
from parsers.shapes import JSON, Envelope, Format, Frame, Named, Routing, Slot
from parsers.transitions import Phase, transitions


@dataclass(frozen=True)
class Demands:
    tools: Sequence[Tool] = ()  # those that may be called
    required: bool = False
    parallel: bool = True
    answer: Schema | None = None  # what the content must be, if it is JSON
    strict_answer: bool = False


def reply_grammar(
    format: Format, tokens: MarkerTokens, special: Collection[int], phase: Phase, demands: Demands
) -> str:
    """`format` is sealed by `tokens`; `special` holds the other tokens that are not text."""
    return _ReplyGrammar(format, tokens, special, demands).source(phase)


class _ReplyGrammar:
    def __init__(
        self, format: Format, tokens: MarkerTokens, special: Collection[int], demands: Demands
    ) -> None:
        self._lark = Lark(tokens.ids)
        self._format = format
        self._special = {*special, *tokens.ids.values()}
        self._demands = demands
        self._table = transitions(format, bool(demands.tools))
        self._calls = {tool.name: CallGrammar(self._lark, tool) for tool in demands.tools}
        self._names = {Slot.NAME: either(map(quote, self._calls))}
        self._routing = format.messages and format.messages.routing
        self._text = self._lark.lexeme(ANYTHING)
        self._ending = self._lark.rule(f"BLANK {self._pattern(format.wrapping.after)}")

    def source(self, phase: Phase) -> str:
        if self._demands.required or self._demands.answer is not None or self._routing:
            return self._lark.source(self._in_order(phase))
        return self._lark.source(self._free_text(phase))

    def _pattern(self, pattern: str) -> str:
        return self._lark.join(*self._lark.pattern(pattern, self._names))

    def _text_until(self, phase: Phase, exits: dict[str, str], *others: str) -> str:
        """Free text, then a marker in `exits` and the rule that it maps to; or one of `others`."""
        lark = self._lark
        markers = "".join([*self._table[phase], *exits])
        inert = sorted(self._special - {lark.token_ids[seal] for seal in SEAL.findall(markers)})
        passed = f"({self._text} <[{','.join(map(str, inert))}]>)* " if inert else ""
        ways = [f"{lark.join(ANYTHING, *lark.literal(m), lazy=True)} {r}" for m, r in exits.items()]
        return lark.rule(passed + lark.rule(*ways, *others))

    def _free_text(self, start: Phase) -> str:
        """Follows the parser's own table, so the two cannot disagree on where a call opens."""
        lark, format = self._lark, self._format
        phases = [Phase.CONTENT] + [Phase.THINKING] * bool(format.thinking)
        rules = {phase: lark.reserve() for phase in phases + [Phase.HEADER] * bool(format.messages)}
        after_call = rules[Phase.CONTENT] if self._demands.parallel else self._ending
        frame_rule = cache(lambda frame: self._frame(frame, after_call))
        for phase, name in rules.items():
            exits = {}
            for marker, target in self._table[phase].items():
                if isinstance(target, Phase):
                    if target is not phase or SEAL.search(marker):
                        exits[marker] = rules[target]
                elif target.opener and target.bodies:
                    exits[marker] = frame_rule(target)
            others = [self._text]
            if phase is Phase.CONTENT and not format.frames[0].opener:
                others.append(self._bare_calls(format.frames[0], after_call))
            lark.define(name, [self._text_until(phase, exits, *others)])
        return rules[start]

    def _bare_calls(self, frame: Frame, then: str) -> str:
        """With no opener, text is a call from where it has named a tool in a call's shape."""
        lark, body = self._lark, frame.bodies[0]
        if isinstance(body, Envelope):
            lead: list[str] = []
            closing = f"{lark.lexeme(BLANK, quote(']'))}?" if then == self._ending else ""
        else:
            lead, closing = [quote("["), BLANK], self._list_end(frame, self._call(frame))
        rules = (call.rules(body) for call in self._calls.values())
        calls = (f"{lark.join(ANYTHING, *lead, *r.trigger, lazy=True)} {r.rest}" for r in rules)
        return f"{lark.rule(*calls)} {closing} {then}"

    def _in_order(self, phase: Phase) -> str:
        """A thought perhaps, and then calls or an answer."""
        lark, format, demands = self._lark, self._format, self._demands
        start = lark.reserve()
        ways = [] if demands.required else self._answers(start)
        if demands.tools:
            ways += (
                [self._routed_calls(self._routing, start)]
                if self._routing
                else self._forced_calls()
            )
        turn = lark.rule(*ways)
        if not (thinking := format.thinking):
            return turn
        closer = format.messages.between if format.messages and self._routing else thinking.closer
        exits = {closer: start if self._routing else turn}
        if not self._routing:
            exits |= self._thought_exits(turn)
        thought = self._text_until(Phase.THINKING, exits)
        opening = lark.join(
            *lark.pattern(format.wrapping.before_thought), *lark.literal(thinking.opener)
        )
        starts = [turn, f"{self._lead()} {opening} {thought}"]
        if phase is Phase.HEADER and demands.tools and not self._routing:
            # The prompt has begun the first header, which may name the tool.
            frame = format.frames[0]
            opener = lark.join(self._names[Slot.NAME], *lark.literal(frame.opener))
            starts.append(f"{opener} {self._forced_frame(frame)}")
        lark.define(start, starts)
        return thought if phase is Phase.THINKING else start

    def _lead(self) -> str:
        """Whitespace, where it cannot be confused with a header's own."""
        return "" if self._format.messages else "BLANK"

    def _thought_exits(self, turn: str) -> dict[str, str]:
        thinking, demands = self._format.thinking, self._demands
        assert thinking
        exits = {}
        for marker in thinking.ended_by:
            if not self._format.messages:
                exits[marker] = turn
            elif not demands.required:
                exits[marker] = self._json()
        if thinking.ended_by_call and demands.tools:
            exits |= {frame.opener: self._forced_frame(frame) for frame in self._format.frames}
        return exits

    def _answers(self, start: str) -> list[str]:
        header = self._pattern(self._format.wrapping.before_answer)
        if self._demands.answer is not None:
            return [f"{self._lead()} {header} {self._json()}"]
        messages = self._format.messages
        assert messages and self._routing
        end = messages.ends[0]
        exits = {end: f"({self._pattern(messages.between.removeprefix(end))} {start})?"}
        text = self._text_until(Phase.CONTENT, exits, self._text)
        headers = [header] + [self._pattern(self._routing.aside)] * bool(self._routing.aside)
        return [f"{header} {text}" for header in headers]

    def _json(self) -> str:
        schema, strict = self._demands.answer, self._demands.strict_answer
        order = Order.SCHEMA if strict else Order.SCHEMA_IF_ALL_REQUIRED
        with about("The schema of the response format"):
            value = ValueGrammar(self._lark, schema, JSON, order, relaxer(strict)).value(schema)
            if value is None:
                raise SchemaError("no value can fit it")
        return f"BLANK {value} {self._pattern(self._format.wrapping.after)}"

    def _forced_calls(self) -> list[str]:
        frames = (frame for frame in self._format.frames if not frame.only_first)
        return [f"{self._lead()} {self._opening(f)} {self._forced_frame(f)}" for f in frames]

    def _opening(self, frame: Frame) -> str:
        lead = self._lark.pattern(self._format.wrapping.before_call, self._names)
        return self._lark.join(*lead, *self._lark.literal(frame.opener))

    def _forced_frame(self, frame: Frame) -> str:
        """After the opener: this frame, and then only more like it."""
        lark = self._lark
        if not self._demands.parallel or not frame.opener:
            return self._frame(frame, self._ending)
        then = lark.reserve()
        rule = self._frame(frame, then)
        closer = f"({lark.join(*lark.literal(frame.closer))})?" if self._format.messages else ""
        lark.define(then, [self._ending, f"BLANK {closer} {self._opening(frame)} {rule}"])
        return rule

    def _routed_calls(self, routing: Routing, start: str) -> str:
        lark, messages, frame = self._lark, self._format.messages, self._format.frames[0]
        assert messages
        ways = []
        for name, call in self._calls.items():
            values = {Slot.NAME: quote(name)}
            headers = (lark.join(*lark.pattern(header, values)) for header in routing.call_headers)
            opener = lark.join(BLANK, *lark.literal(frame.opener), BLANK) if frame.opener else ""
            ways.append(f"{lark.rule(*headers)} {opener} {call.rules(frame.bodies[0]).whole}")
        more = [f"{self._pattern(messages.between)} {start}"] * self._demands.parallel
        closer = lark.join(BLANK, *lark.literal(frame.closer))
        return f"{lark.rule(*ways)} (BLANK | {closer} {lark.rule(self._ending, *more)})"

    def _call(self, frame: Frame, envelopes: bool | None = None) -> str:
        bodies = [b for b in frame.bodies if envelopes in (None, isinstance(b, Envelope))]
        return self._lark.rule(
            *(c.rules(body).whole for body in bodies for c in self._calls.values())
        )

    def _list_end(self, frame: Frame, call: str) -> str:
        comma = self._lark.lexeme(BLANK, '","', BLANK)
        more = f"({comma} {call})* " * self._demands.parallel
        is_json = isinstance(frame.bodies[0], Envelope) and frame.bodies[0].literals == JSON
        trailing = "" if is_json or len(frame.bodies) > 1 else f"{comma}? "
        return f"{more}{trailing}{self._lark.lexeme(BLANK, quote(']'))}"

    def _frame(self, frame: Frame, then: str) -> str:
        """After the opener. The reply may end once a call is complete, without its end tags."""
        lark, demands, first = self._lark, self._demands, frame.bodies[0]
        call = self._call(frame)
        tail = self._pattern(first.tail) if isinstance(first, Named) and first.tail else ""
        inside = [call] if not frame.listed or isinstance(first, Envelope) else []
        if frame.separator is not None and demands.parallel:
            # A named call begins with its own whitespace.
            separator = "" if isinstance(first, Named) else self._pattern(frame.separator)
            inside = [f"{call} ({tail} {separator} {call})*"]
        if frame.listed or (not frame.closer and len(frame.bodies) > 1):
            item = self._call(frame, None if frame.listed else True)
            bracket = lark.lexeme(quote("["), BLANK)
            inside.append(f"{bracket} {item} {self._list_end(frame, item)}")
            if not demands.required and demands.answer is None:
                inside.append(f"{bracket} {lark.lexeme(BLANK, quote(']'))}")
        closes = frame.closer and not self._format.messages  # a message's end is `then`'s to read
        closer = lark.join(BLANK, *lark.literal(frame.closer)) if closes else ""
        return lark.rule(f"BLANK {lark.rule(*inside)} (BLANK | {tail} ({closer} {then})?)")
