"""The grammar of one call to one tool, in each kind of body."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import NamedTuple

from parsers.frames import EXTRA_KEYS
from parsers.grammar import scalars
from parsers.grammar.flatten import Plain, Relax
from parsers.grammar.lark import BLANK, Lark, Text, either, quote
from parsers.grammar.members import Punctuation
from parsers.grammar.values import Order, ValueGrammar, excluding
from parsers.schemas import Schema, SchemaError, Tool
from parsers.shapes import JSON, PYTHON, Body, Envelope, Keywords, Literals, Named, Slot, Tags


class CallRules(NamedTuple):
    whole: str
    trigger: list[str]  # for formats with no opener: the text after which this is a call...
    rest: str  # ...and what must follow it


def relaxer(strict: bool) -> Relax:
    def relax(keyword: str) -> None:
        if strict:
            raise SchemaError(
                f"`{keyword}` cannot be enforced as it is used here, and strict is set"
            )

    return relax


@contextmanager
def about(subject: str, kind: type[SchemaError] = SchemaError) -> Iterator[None]:
    """Says whose schema an error is about."""
    try:
        yield
    except SchemaError as error:
        raise kind(f"{subject}: {error}.") from error
    except RecursionError as error:
        raise kind(f"{subject}: it refers to itself without end.") from error


def _closed(plain: Plain) -> Plain:
    """A function takes only the parameters that it names, unless its schema says otherwise."""
    if "properties" not in plain or "additionalProperties" in plain:
        return plain
    named = {key: True for key in plain.get("required", ()) if key not in plain["properties"]}
    return plain | {"properties": plain["properties"] | named, "additionalProperties": False}


@lru_cache(maxsize=64)
def _envelope_key(notation: Literals, *keys: str) -> Text:
    spelled = either(scalars.quoted(key, notation) for key in keys)
    return Text(f'{BLANK} {spelled} {BLANK} ":" {BLANK}')


class CallGrammar:
    def __init__(self, lark: Lark, tool: Tool) -> None:
        self._lark = lark
        self._tool = tool
        self._arguments: dict[Literals | Keywords | Tags, str] = {}

    def rules(self, body: Body) -> CallRules:
        """A call up to where it is complete, without its body's tail."""
        with about(f"The parameters of tool `{self._tool.name}`"):
            return self._envelope(body) if isinstance(body, Envelope) else self._named(body)

    def _named(self, body: Named) -> CallRules:
        lark = self._lark
        head = lark.pattern(body.head, {Slot.NAME: quote(self._tool.name)})
        if isinstance(body.arguments, Keywords):
            head.append(quote("("))
        elif isinstance(body.arguments, Literals) and head[-1:] != [BLANK]:
            head.append(BLANK)
        rest = f"{self._notated(body.arguments)} {lark.join(*lark.pattern(body.end))}"
        return CallRules(f"{lark.join(BLANK, *head)} {rest}", head, rest)

    def _envelope(self, body: Envelope) -> CallRules:
        lark, notation = self._lark, body.literals
        name = scalars.quoted(self._tool.name, notation)
        arguments = self._notated(notation)
        comma, close = lark.lexeme(BLANK, '","'), lark.lexeme(BLANK, '"}"')

        key = partial(_envelope_key, notation)
        if not body.name_keys:
            return CallRules(
                f'"{{" {lark.lexeme(key(self._tool.name))} {arguments} {close}', [], ""
            )
        name_key, arguments_key = key(*body.name_keys), key(*body.argument_keys)
        short = lark.lexeme(scalars.quoted_string(notation, "{0,40}"))
        extra = f"{lark.lexeme(key(*EXTRA_KEYS))} {short}"
        start = lark.rule(f'"{{" ({extra} {comma}){{0,2}}')
        end = lark.rule(f"({comma} {extra}){{0,2}} {close}")
        named = f"{lark.lexeme(name_key)} {lark.lexeme(name)}"
        given = f"{lark.lexeme(arguments_key)} {arguments}"
        whole = f"{start} ({named} {comma} {given} | {given} {comma} {named}) {end}"
        typed = Text(f'({key("type")} {scalars.quoted("function", notation)} {BLANK} ",")?')
        trigger = [quote("{"), typed, name_key, name, BLANK, quote(","), arguments_key]
        return CallRules(whole, list(trigger), f"BLANK {arguments} {end}")

    def _notated(self, notation: Literals | Keywords | Tags) -> str:
        if notation not in self._arguments:
            rules = [rule for rule in self._argument_rules(notation) if rule]
            if not rules:
                raise SchemaError("no object can fit them")
            self._arguments[notation] = self._lark.rule(*rules)
        return self._arguments[notation]

    def _argument_rules(self, notation: Literals | Keywords | Tags) -> Iterator[str | None]:
        lark, tool = self._lark, self._tool
        literals = notation if isinstance(notation, Literals) else PYTHON
        order = Order.SCHEMA if tool.strict else Order.FREE
        values = ValueGrammar(lark, tool.parameters, literals, order, relaxer(tool.strict))
        objects = (p for p in values.alternatives(tool.parameters) if p["type"] == "object")
        for plain in map(_closed, objects):
            known = [*plain.get("properties", ()), *plain.get("required", ())]
            if isinstance(notation, Literals):
                yield values.one_of([plain])
            elif isinstance(notation, Keywords):
                inside = values.members(
                    plain, partial(self._keyword, values, known), values.comma()
                )
                yield inside and f"{inside} {lark.lexeme(BLANK, quote(')'))}"
            else:
                yield values.members(
                    plain, partial(self._tag, values, notation, known), Punctuation()
                )
        if isinstance(notation, Tags) and notation.whole:
            before, after = (lark.pattern(pattern) for pattern in notation.whole)
            yield f"{lark.join(BLANK, *before)} {self._notated(JSON)} {lark.join(*after)}"

    def _keyword(
        self, values: ValueGrammar, known: list[str], key: str | None, schema: Schema
    ) -> str | None:
        value = values.value(schema)
        name = quote(key) if key else excluding("/[A-Za-z_][A-Za-z0-9_]*/", map(quote, known))
        return value and f"{self._lark.lexeme(BLANK, name, BLANK, quote('='), BLANK)} {value}"

    def _tag(
        self, values: ValueGrammar, tags: Tags, known: list[str], key: str | None, schema: Schema
    ) -> str | None:
        lark = self._lark

        def spelled(key: str) -> Text:
            return quote(
                key.replace("&", "&amp;").replace('"', "&quot;") if tags.escaped_keys else key
            )

        def head(plain: Plain) -> str:
            name = (
                spelled(key) if key else excluding(r"/\w([\w. -]{0,62}\w)?/", map(spelled, known))
            )
            kind = plain["type"]
            flags = (
                [tags.flags[kind != "string"]]
                if tags.flags
                else [kind, kind.replace("integer", "number")]
            )
            parts = lark.pattern(tags.head, {Slot.KEY: name, Slot.TYPE: either(map(quote, flags))})
            return lark.join(*parts, *([Text(f"{quote(tags.padding)}?")] if tags.padding else []))

        rules = []
        for plain in values.alternatives(schema):
            if plain["type"] == "string":
                value = scalars.raw_string(lark, plain, tags.closer, values.relax, tags.padding)
                rules.append(f"{head(plain)} {value}")
            elif literal := values.one_of([plain]):
                rules.append(
                    f"{head(plain)} {literal} {lark.join(BLANK, *lark.literal(tags.closer))}"
                )
        return lark.rule(*rules) if rules else None
