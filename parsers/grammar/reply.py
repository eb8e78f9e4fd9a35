"""The grammar of a whole reply: free text and thought, valid calls, or an answer in JSON."""

from collections.abc import Collection
from functools import cache

from parsers.grammar.calls import about, relaxer
from parsers.grammar.frames import Demands, FrameGrammar
from parsers.grammar.lark import ANYTHING, Lark
from parsers.grammar.values import Order, ValueGrammar
from parsers.markers import SEAL, MarkerTokens
from parsers.schemas import AnswerSchemaError, SchemaError
from parsers.shapes import JSON, Format, Slot
from parsers.transitions import Phase, transitions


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
        self._frames = FrameGrammar(self._lark, format, demands)
        self._routing = format.messages and format.messages.routing
        self._text = self._lark.lexeme(ANYTHING)

    def source(self, phase: Phase) -> str:
        if self._demands.required or self._demands.answer is not None or self._routing:
            return self._lark.source(self._in_order(phase))
        return self._lark.source(self._free_text(phase))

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
        after_call = rules[Phase.CONTENT] if self._demands.parallel else self._frames.ending
        frame_rule = cache(lambda frame: self._frames.frame(frame, after_call))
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
                others.append(self._frames.bare_calls(format.frames[0], after_call))
            lark.define(name, [self._text_until(phase, exits, *others)])
        return rules[start]

    def _in_order(self, phase: Phase) -> str:
        """A thought perhaps, and then calls or an answer."""
        lark, format, demands = self._lark, self._format, self._demands
        start = lark.reserve()
        ways = [] if demands.required else self._answers(start)
        if demands.tools:
            ways += (
                [self._frames.routed_calls(self._routing, start)]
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
            opener = lark.join(self._frames.names[Slot.NAME], *lark.literal(frame.opener))
            starts.append(f"{opener} {self._frames.forced_frame(frame)}")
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
            exits |= {
                frame.opener: self._frames.forced_frame(frame) for frame in self._format.frames
            }
        return exits

    def _answers(self, start: str) -> list[str]:
        header = self._frames.pattern(self._format.wrapping.before_answer)
        if self._demands.answer is not None:
            return [f"{self._lead()} {header} {self._json()}"]
        messages = self._format.messages
        assert messages and self._routing
        end = messages.ends[0]
        exits = {end: f"({self._frames.pattern(messages.between.removeprefix(end))} {start})?"}
        text = self._text_until(Phase.CONTENT, exits, self._text)
        headers = [header] + [self._frames.pattern(self._routing.aside)] * bool(self._routing.aside)
        return [f"{header} {text}" for header in headers]

    def _json(self) -> str:
        schema, strict = self._demands.answer, self._demands.strict_answer
        order = Order.SCHEMA if strict else Order.SCHEMA_IF_ALL_REQUIRED
        with about("The schema of the response format", AnswerSchemaError):
            value = ValueGrammar(self._lark, schema, JSON, order, relaxer(strict)).value(schema)
            if value is None:
                raise SchemaError("no value can fit it")
        return f"BLANK {value} {self._frames.pattern(self._format.wrapping.after)}"

    def _forced_calls(self) -> list[str]:
        frames = (frame for frame in self._format.frames if not frame.only_first)
        return [
            f"{self._lead()} {self._frames.opening(f)} {self._frames.forced_frame(f)}"
            for f in frames
        ]
