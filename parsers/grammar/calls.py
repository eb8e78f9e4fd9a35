"""The grammar of one call to one tool, in each kind of body."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import NamedTuple

from parsers.frames import EXTRA_KEYS
from parsers.grammar import scalars
from parsers.grammar.elements import ElementGrammar
from parsers.grammar.lark import BLANK, Lark, Text, either, quote
from parsers.grammar.tags import TagGrammar
from parsers.grammar.values import Order, ValueGrammar, excluding
from parsers.markers import SEAL
from parsers.patterns import after_first_literal
from parsers.schemas import ANY_OBJECT, Schema, SchemaError, SchemaLimitError, Tool
from parsers.schemas.flatten import Plain, closed, named_keys
from parsers.schemas.normal import normalise, without
from parsers.shapes import (
    JSON,
    PYTHON,
    Body,
    Elements,
    Envelope,
    Frame,
    Keywords,
    Literals,
    Named,
    Slot,
    Tags,
)


class Trigger(NamedTuple):
    """Where a call has no opener: the text after which it is one, and what must follow that."""

    text: list[str]
    rest: str


class CallRules(NamedTuple):
    whole: str
    triggers: list[Trigger]


@contextmanager
def about(subject: str, kind: type[SchemaError] = SchemaError) -> Iterator[None]:
    """Says whose schema an error is about."""
    try:
        yield
    except (SchemaError, RecursionError) as error:
        raise kind(f"{subject}: {_reason(error)}.") from error


def _reason(error: Exception) -> str:
    return "its parts nest too deeply" if isinstance(error, RecursionError) else str(error)


@lru_cache(maxsize=64)
def _envelope_key(notation: Literals, *keys: str) -> Text:
    spelled = either(scalars.quoted(key, notation) for key in keys)
    return Text(f'{BLANK} {spelled} {BLANK} ":" {BLANK}')


class CallGrammar:
    def __init__(self, lark: Lark, tool: Tool) -> None:
        self._lark = lark
        self._name = tool.name
        self._strict = tool.strict
        self._order = Order.STRICT if tool.strict else Order.FREE
        self._subject = f"The schema of tool `{tool.name}`"
        self._faults: list[str] = []
        self._relaxed: set[str] = set()
        self._rules: dict[tuple[Body, str], CallRules] = {}
        forgive = None if tool.strict else self._faults.append
        with about(self._subject):
            self._schema = normalise(
                tool.parameters, strict=tool.strict, forgive=forgive, relaxed=self._relaxed
            )

    @property
    def enforced(self) -> Schema:
        """What the rules made so far hold a call to, in normal form."""
        return without(self._schema, self._relaxed)

    @property
    def relaxations(self) -> list[str]:
        return self._faults + [f"`{keyword}` is not enforced" for keyword in sorted(self._relaxed)]

    def rules(self, body: Body, frame: Frame) -> CallRules:
        """A call up to where it is complete, without its body's tail."""
        key = body, frame.closer  # A call without its opener shares the rules of its frame.
        if key not in self._rules:
            with about(self._subject):
                self._rules[key] = self._relaxing(partial(self._body, body, frame))
        return self._rules[key]

    def _relaxing(self, build: Callable[[], CallRules]) -> CallRules:
        """A tool that is not strict takes any object, if it would otherwise take none."""
        try:
            with self._lark.transaction():
                return build()
        except (SchemaError, RecursionError) as error:
            if self._strict or isinstance(error, SchemaLimitError):
                raise
            self._faults.append(f"{_reason(error)}, so any object is taken")
        self._schema = ANY_OBJECT
        return build()

    def _body(self, body: Body, frame: Frame) -> CallRules:
        if isinstance(body, Envelope):
            return self._envelope(body)
        lark = self._lark
        head = lark.pattern(body.head, {Slot.NAME: quote(self._name)})
        if isinstance(body.arguments, Tags):
            return self._tagged(body, frame, head)
        if isinstance(body.arguments, Keywords):
            head.append(quote("("))
        elif head[-1:] != [BLANK]:
            head.append(BLANK)
        rest = f"{self._arguments(body.arguments)} {lark.join(*lark.pattern(body.end))}"
        trigger = head[:-1] if head[-1] == BLANK else head  # A lazy lexeme would match no blank.
        return CallRules(f"{self._named(head)} {rest}", [Trigger(trigger, f"BLANK {rest}")])

    def _named(self, head: list[str]) -> str:
        """What comes before the name is one lexeme for all tools, which keeps the lexer small."""
        name = quote(self._name)
        at = head.index(name) if name in head else len(head)
        while at and head[at - 1].endswith("?"):  # An optional prefix could swallow a name's start.
            at -= 1
        return f"{self._lark.join(BLANK, *head[:at])} {self._lark.join(*head[at:])}"

    def _tagged(self, body: Named, frame: Frame, head: list[str]) -> CallRules:
        lark, tags = self._lark, body.arguments
        assert isinstance(tags, Tags)
        values = self._values(PYTHON)
        grammar = TagGrammar(lark, values, body, frame)
        objects = list(filter(None, map(grammar.members, self._objects(values))))
        if not objects:
            raise SchemaError("no object can fit it")
        ending = lark.join(*lark.pattern(after_first_literal(body.end))) if body.end else ""

        def ways(unbarred: bool) -> Iterator[Trigger]:
            for members in objects:
                for follower, rest in grammar.ways(members, unbarred).items():
                    yield Trigger([BLANK, *lark.literal(follower)], f"{rest} {ending}")

        rests = [f"{lark.join(*way.text)} {way.rest}" for way in ways(unbarred=False)]
        if tags.whole:
            before, after = map(lark.pattern, (tags.whole[0], tags.whole[1] + body.end))
            rests.append(f"{lark.join(BLANK, *before)} {self._arguments(JSON)} {lark.join(*after)}")
        rest = lark.rule(*rests)
        triggers = [Trigger(head, rest)]
        if not SEAL.search(body.head):
            # An answer may quote a call's first tag, so it is the second that begins a call.
            triggers = [Trigger(head + way.text, way.rest) for way in ways(unbarred=True)]
        return CallRules(f"{self._named(head)} {rest}", triggers)

    def _envelope(self, body: Envelope) -> CallRules:
        lark, notation = self._lark, body.literals
        name = scalars.quoted(self._name, notation)
        arguments = self._arguments(notation)
        comma, close = lark.lexeme(BLANK, '","'), lark.lexeme(BLANK, '"}"')

        key = partial(_envelope_key, notation)
        if not body.name_keys:
            return CallRules(f'"{{" {lark.lexeme(key(self._name))} {arguments} {close}', [])
        name_key, arguments_key = key(*body.name_keys), key(*body.argument_keys)
        short = lark.lexeme(scalars.quoted_string(notation, "{0,40}"))
        extra = f"{lark.lexeme(key(*EXTRA_KEYS))} {short}"
        start = lark.rule(f'"{{" ({extra} {comma}){{0,2}}')
        end = lark.rule(f"({comma} {extra}){{0,2}} {close}")
        named = f"{lark.lexeme(name_key)} {lark.lexeme(name)}"
        given = f"{lark.lexeme(arguments_key)} {arguments}"
        whole = f"{start} ({named} {comma} {given} | {given} {comma} {named}) {end}"
        typed = Text(f'({key("type")} {scalars.quoted("function", notation)} {BLANK} ",")?')
        trigger: list[str] = [quote("{"), typed, name_key, name, BLANK, quote(","), arguments_key]
        return CallRules(whole, [Trigger(trigger, f"BLANK {arguments} {end}")])

    def _arguments(self, notation: Literals | Keywords | Elements) -> str:
        if isinstance(notation, Elements):
            elements = ElementGrammar(
                self._lark, self._schema, notation, self._order, self._relaxed
            )
            rules = [elements.children(plain) for plain in self._objects(elements)]
        elif isinstance(notation, Keywords):
            values = self._values(PYTHON)
            rules = [self._keywords(values, plain) for plain in self._objects(values)]
        else:
            values = self._values(notation)
            rules = [values.one_of([plain]) for plain in self._objects(values)]
        if not any(rules):
            raise SchemaError("no object can fit it")
        return self._lark.rule(*filter(None, rules))

    def _values(self, notation: Literals) -> ValueGrammar:
        return ValueGrammar(self._lark, self._schema, notation, self._order, self._relaxed)

    def _objects(self, values: ValueGrammar) -> list[Plain]:
        return [closed(p) for p in values.alternatives(self._schema) if p["type"] == "object"]

    def _keywords(self, values: ValueGrammar, plain: Plain) -> str | None:
        lark, known = self._lark, named_keys(plain)

        def keyword(key: str | None, schema: Schema) -> str | None:
            value = values.value(schema)
            name = quote(key) if key else excluding("/[A-Za-z_][A-Za-z0-9_]*/", map(quote, known))
            return value and f"{values.key(name, '=')} {value}"

        inside = values.separated(plain, keyword)
        return inside and f"{inside} {lark.lexeme(BLANK, quote(')'))}"
