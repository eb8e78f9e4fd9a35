"""The grammar of a whole reply: free text and thought, valid calls, or an answer in JSON."""

from collections.abc import Collection
from functools import cache
from typing import NamedTuple

from parsers.grammar import scalars
from parsers.grammar.calls import about
from parsers.grammar.frames import Demands, FrameGrammar
from parsers.grammar.lark import ANYTHING, Lark, Text
from parsers.grammar.values import Order, ValueGrammar
from parsers.markers import SEAL, MarkerTokens
from parsers.schemas import AnswerSchemaError, Schema, SchemaError
from parsers.schemas.normal import normalise
from parsers.shapes import JSON, Format, Slot, thought_closer
from parsers.transitions import Phase, bare_frames, thought_openings, transitions

_BLANKS = Text(r"/[ \t\r\n]*/")
_WORDS = Text(r"/[ \t\r\n]*[^ \t\r\n](?s:.*)/")
_NEWLINES = Text(r"/\n{0,8}/")
_LAYOUT = Text(r"/[ \t\r\n]{0,8}/")  # all the whitespace that may come before an answer


class ReplyGrammar(NamedTuple):
    source: str
    schemas: dict[str, Schema]  # by tool: what the grammar enforces, in normal form
    relaxations: dict[str, list[str]]  # by tool: what it does not


def reply_grammar(
    format: Format, tokens: MarkerTokens, special: Collection[int], phase: Phase, demands: Demands
) -> ReplyGrammar:
    """`format` is sealed by `tokens`; `special` holds the other tokens that are not text."""
    builder = _Builder(format, tokens, special, demands)
    source, calls = builder.source(phase), builder.frames.calls
    return ReplyGrammar(
        source,
        {name: call.enforced for name, call in calls.items()},
        {name: call.relaxations for name, call in calls.items()},
    )


class _Builder:
    def __init__(
        self, format: Format, tokens: MarkerTokens, special: Collection[int], demands: Demands
    ) -> None:
        self._lark = Lark(tokens.ids)
        self._format = format
        self._special = {*special, *tokens.ids.values()}
        self._demands = demands
        self._table = transitions(format, bool(demands.tools))
        self.frames = FrameGrammar(self._lark, format, demands)
        self._routing = format.messages and format.messages.routing
        self._text = self._lark.lexeme(ANYTHING)

    def source(self, phase: Phase) -> str:
        if self._demands.required or self._demands.answer is not None or self._routing:
            return self._lark.source(self._in_order(phase))
        return self._lark.source(self._free_text(phase))

    def _text_until(self, phase: Phase, exits: dict[str, str], *others: str) -> str:
        """Free text, then a marker in `exits` and the rule that it maps to; or one of `others`."""
        inert = self._inert(*self._table[phase], *exits)
        passed = f"({self._text} {inert})* " if inert else ""
        return self._lark.rule(passed + self._ways(exits, *others))

    def _ways(self, exits: dict[str, str], *others: str) -> str:
        lark = self._lark
        ways = [f"{lark.join(ANYTHING, *lark.literal(m), lazy=True)} {r}" for m, r in exits.items()]
        return lark.rule(*ways, *others)

    def _inert(self, *markers: str) -> str:
        """The tokens that are not text and not in these markers. Empty if there is none."""
        used = {self._lark.token_ids[seal] for seal in SEAL.findall("".join(markers))}
        ids = sorted(self._special - used)
        return f"<[{','.join(map(str, ids))}]>" if ids else ""

    def _free_text(self, start: Phase) -> str:
        """Follows the parser's own table, so the two cannot disagree on where a call opens."""
        lark, format = self._lark, self._format
        phases = [Phase.CONTENT]
        phases += [Phase.THINKING] if format.thinking else []
        phases += [Phase.HEADER] if format.messages else []
        rules = {phase: lark.reserve() for phase in phases}
        opening = lark.reserve()  # content that has not begun, where a thought may still open
        after_call = opening if self._demands.parallel else self.frames.ending
        frame_rule = cache(lambda frame: self.frames.frame(frame, after_call))
        for phase, name in rules.items():
            exits = {}
            for marker, target in self._table[phase].items():
                if isinstance(target, Phase):
                    if target is not phase or SEAL.search(marker):
                        exits[marker] = rules[target]
                elif target.opener and target.bodies:
                    exits[marker] = frame_rule(target)
            others = [self._text]
            if phase is Phase.CONTENT:
                others += (self.frames.bare_calls(f, after_call) for f in bare_frames(format))
                lark.define(opening, self._opening(rules, self._ways(exits, *others)))
            lark.define(name, [self._text_until(phase, exits, *others)])
        if start is not Phase.CONTENT:
            return rules[start]
        firsts = (self.frames.bare_calls(f, after_call) for f in format.frames if f.only_first)
        return lark.rule(opening, *firsts)

    def _opening(self, rules: dict[Phase, str], content_ways: str) -> list[str]:
        lark, openings, content = self._lark, thought_openings(self._format), rules[Phase.CONTENT]
        ways = [content_ways]
        for marker, phase in openings.items():
            ways.append(f"{lark.join(_BLANKS, *lark.literal(marker), lazy=True)} {rules[phase]}")
            if SEAL.search(marker):
                ways.append(f"{lark.join(_WORDS, *lark.literal(marker))} {content}")
        if inert := self._inert(*self._table[Phase.CONTENT], *openings):
            ways.append(f"{self._text} {inert} {content}")
        return ways

    def _in_order(self, phase: Phase) -> str:
        """A thought perhaps, and then calls or an answer."""
        lark, format, demands = self._lark, self._format, self._demands
        start = lark.reserve()
        ways = [] if demands.required else self._answers(start)
        if demands.tools:
            ways += (
                [self.frames.routed_calls(self._routing, start)]
                if self._routing
                else self._forced_calls()
            )
        turn = lark.rule(*ways)
        if not (thinking := format.thinking):
            return turn
        if demands.answer and not demands.answer.quoted and not format.messages:
            closed = lark.rule(f"{lark.lexeme(_NEWLINES)} {turn}")
        else:
            closed = start if self._routing else turn
        exits = {thought_closer(format): closed}
        if not self._routing:
            exits |= self._thought_exits(turn)
        thought = self._text_until(Phase.THINKING, exits)
        opening = lark.join(
            *lark.pattern(format.wrapping.before_thought), *lark.literal(thinking.opener)
        )
        # A plain answer may begin with whitespace, so whitespace must not lead to a thought.
        lead = "" if demands.answer and not demands.answer.quoted else self._lead()
        starts = [turn, f"{lead} {opening} {thought}"]
        if phase is Phase.HEADER and demands.tools and not self._routing:
            # The prompt has begun the first header, which may name the tool.
            frame = format.frames[0]
            opener = lark.join(self.frames.names[Slot.NAME], *lark.literal(frame.opener))
            starts.append(f"{opener} {self.frames.forced_frame(frame)}")
        lark.define(start, starts)
        return thought if phase is Phase.THINKING else start

    def _lead(self) -> str:
        """Whitespace, where it cannot be confused with a header's own."""
        return "" if self._format.messages else self._lark.lexeme(_LAYOUT)

    def _thought_exits(self, turn: str) -> dict[str, str]:
        thinking, demands = self._format.thinking, self._demands
        assert thinking
        exits = {}
        for marker in thinking.ended_by:
            if not self._format.messages:
                exits[marker] = turn
            elif not demands.required:
                exits[marker] = self._answer()
        if thinking.ended_by_call and demands.tools:
            exits |= {
                frame.opener: self.frames.forced_frame(frame) for frame in self._format.frames
            }
        return exits

    def _answers(self, start: str) -> list[str]:
        header = self.frames.pattern(self._format.wrapping.before_answer)
        if self._demands.answer is not None:
            lead = self._lead() if self._format.wrapping.before_answer else ""
            return [f"{lead} {header} {self._answer()}"]
        messages = self._format.messages
        assert messages and self._routing
        exits = {messages.ends[0]: f"({self.frames.pattern(messages.own_start)} {start})?"}
        text = self._text_until(Phase.CONTENT, exits, self._text)
        headers = [header] + [self.frames.pattern(self._routing.aside)] * bool(self._routing.aside)
        return [f"{header} {text}" for header in headers]

    def _answer(self) -> str:
        lark, answer = self._lark, self._demands.answer
        assert answer
        order = Order.STRICT if answer.strict else Order.SCHEMA_IF_ALL_REQUIRED
        with about(f"The schema of `{answer.field}`", AnswerSchemaError):
            schema = normalise(answer.schema, strict=answer.strict)
            values = ValueGrammar(lark, schema, JSON, order, set())
            if answer.quoted:
                value = values.value(schema)
                value = value and f"{lark.lexeme(_LAYOUT)} {value}"
            else:
                texts = [scalars.raw_text(p, values.relax) for p in values.alternatives(schema)]
                value = lark.lexeme(" | ".join(texts)) if texts else None
            if value is None:
                raise SchemaError("no value can fit it")
        return f"{value} {self.frames.pattern(self._format.wrapping.after)}"

    def _forced_calls(self) -> list[str]:
        frames = (f for f in self._format.frames if not (f.only_first and f.listed))
        return [
            f"{self._lead()} {self.frames.opening(f)} {self.frames.forced_frame(f)}" for f in frames
        ]
