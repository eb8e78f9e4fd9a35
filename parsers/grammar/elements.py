"""The grammar of arguments that are nested elements."""

from parsers.grammar import scalars
from parsers.grammar.lark import Lark, Text, quote, without
from parsers.grammar.members import Member, Punctuation
from parsers.grammar.values import Order, ValueGrammar, exactly, excluding
from parsers.markers import SEAL
from parsers.schemas import Schema
from parsers.schemas.flatten import Plain, named_keys
from parsers.shapes import JSON, Elements

_ANY_KEY = Text(r"/[^\/<>][^<>]{0,255}/")


class ElementGrammar(ValueGrammar):
    """A value's rule ends with its closing tag, whose name the parser does not read."""

    def __init__(
        self, lark: Lark, root: Schema, elements: Elements, order: Order, relaxed: set[str]
    ) -> None:
        super().__init__(lark, root, JSON, order, relaxed)
        self._elements = elements
        self._closer = [*lark.literal(f"{elements.opener}/"), _ANY_KEY, quote(">")]

    def children(self, plain: Plain) -> str | None:
        known = named_keys(plain)

        def member(key: str | None, schema: Schema) -> Member | None:
            name = quote(key) if key else excluding(_ANY_KEY, map(quote, known))
            value = self.value(schema)
            return Member(f"{self._opener(name)} {value}") if value else None

        if "propertyNames" in plain:
            self.relax("propertyNames")
        found = self.members(plain, member, Punctuation())
        return found.rule() if found else None

    def _opener(self, name: Text) -> str:
        return self._lark.join(*self._lark.literal(self._elements.opener), name, quote(">"))

    def _plain(self, plain: Plain) -> str | None:
        lark, kind = self._lark, plain["type"]
        if kind == "string":
            text = scalars.raw_text(plain, self.relax)
            if not SEAL.search(self._elements.opener):
                text = f"({text} & {without(self._elements.opener)})"
            return lark.join(Text(text), *self._closer)
        if kind in ("array", "object") and "enum" in plain:
            return self.one_of(map(exactly, plain["enum"]))
        if kind == "array":
            inside = self.items(plain, self._opener(quote(self._elements.item)), "")
        else:
            inside = self.children(plain) if kind == "object" else super()._plain(plain)
        return inside and lark.rule(f"{inside} {lark.join(*self._closer)}")
