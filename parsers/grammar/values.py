"""The grammar of a value that fits a schema, in any notation.

llguidance's own JSON fixes the order of keys and knows one notation, so structure is built here.
A rule of None means that no value can fit.
"""

import json
from collections.abc import Callable, Iterable
from enum import Enum, auto
from typing import Any

from parsers.grammar import scalars
from parsers.grammar.flatten import Flattener, Plain, Relax
from parsers.grammar.lark import BLANK, Lark, Text, either, quote
from parsers.grammar.members import Member, Punctuation, members
from parsers.schemas import Schema, SchemaError, type_of
from parsers.shapes import JSON, Literals

# Writes one member, given its key (None for any but the known ones) and its value's schema.
MemberRule = Callable[[str | None, Schema], str | None]

_ANY = tuple({"type": kind} for kind in ("string", "number", "boolean", "null", "array", "object"))
_WORDS = {True: ("true", "True"), False: ("false", "False"), None: ("null", "None")}
_UNENFORCEABLE = (
    *("uniqueItems", "contains", "minProperties", "dependentRequired", "dependentSchemas"),
    *("dependencies", "maxProperties"),
)


class Order(Enum):
    FREE = auto()
    SCHEMA = auto()
    SCHEMA_IF_ALL_REQUIRED = auto()  # where a fixed order cannot make the model skip a key


class ValueGrammar:
    def __init__(self, lark: Lark, root: Schema, notation: Literals, order: Order, relax: Relax):
        self.relax = relax
        self._lark = lark
        self._notation = notation
        self._order = order
        self._flattener = Flattener(root, relax, lark.spend)
        self._recursive: dict[str, str | None] = {}
        self._reentered: set[str] = set()

    def alternatives(self, schema: Schema) -> list[Plain]:
        """Plain alternatives, each with a type and only keywords that can be enforced."""
        plains = self._flattener.alternatives(schema)
        checked = (self._checked(plain) for plain in (_ANY if {} in plains else plains))
        return [plain for plain in checked if plain is not None]

    def value(self, schema: Schema) -> str | None:
        if isinstance(schema, dict):
            schema = {k: v for k, v in schema.items() if k not in ("description", "title")}
        key = repr(schema)
        self._lark.spend(len(key) // 200)
        if schema in (True, {}) or "$ref" in key:
            return self._recursive_value(key, schema)
        # Without references a schema means the same in every tool, and most are much alike.
        shared, known = (key, self._notation, self._order), self._lark.values
        if shared not in known:
            known[shared] = self.one_of(self.alternatives(schema))
        return known[shared]

    def _recursive_value(self, key: str, schema: Schema) -> str | None:
        if key not in self._recursive:
            name = self._recursive[key] = self._lark.reserve()
            if rule := self.one_of(self.alternatives(schema)):
                return self._lark.define(name, [rule])
            if key in self._reentered:
                raise SchemaError("a recursive part of it can hold no value")
            self._recursive[key] = None
        self._reentered.add(key)
        return self._recursive[key]

    def one_of(self, plains: Iterable[Plain]) -> str | None:
        rules = [rule for plain in plains if (rule := self._plain(plain))]
        return self._lark.rule(*rules) if rules else None

    def members(self, plain: Plain, write: MemberRule, marks: Punctuation) -> str | None:
        required = dict.fromkeys(plain.get("required", ()))
        other = plain.get("additionalProperties", True)
        properties = plain.get("properties", {})
        known = []
        for key in dict.fromkeys([*properties, *required]):
            self._lark.spend()
            if rule := write(key, properties.get(key, other)):
                known.append(Member(rule, key in required))
            elif key in required:
                return None
        ordered = self._order is Order.SCHEMA or (
            self._order is Order.SCHEMA_IF_ALL_REQUIRED and all(m.required for m in known)
        )
        return members(self._lark, known, write(None, other), marks, ordered)

    def comma(self) -> Punctuation:
        return Punctuation(self._lark.lexeme(BLANK, '","'), trailing=self._notation.python)

    def key(self, key: Text) -> str:
        return self._lark.lexeme(BLANK, key, BLANK, '":"', BLANK)

    def _checked(self, plain: Plain) -> Plain | None:
        kind = plain["type"]
        if kind in ("object", "array"):
            for keyword in _UNENFORCEABLE:
                if plain.get(keyword) and not _implied(plain, keyword):
                    self.relax(keyword)
            return self._with_open_keys(plain)
        limits = {k: v for k, v in plain.items() if k != "enum"}
        if len(limits) == 1:
            return plain
        self._lark.spend(scalars.CHECK_WORK * (1 + len(plain.get("enum", ()))))
        kept = scalars.enforceable(limits, self.relax)
        if kept is None or "enum" not in plain:
            return kept
        values = [
            v for v in plain["enum"] if not scalars.fault(scalars.native(kept | {"const": v}))
        ]
        return {"type": kind, "enum": values} if values else None

    def _with_open_keys(self, plain: Plain) -> Plain:
        """A map with one pattern for its keys is enforced, as "propertyNames"."""
        patterns, names = plain.get("patternProperties"), plain.get("propertyNames", True)
        if names in (True, {}, {"type": "string"}):
            plain = {k: v for k, v in plain.items() if k != "propertyNames"}
        elif plain.get("properties") or plain.get("required") or self._notation.fence:
            self.relax("propertyNames")
        if not patterns:
            return plain
        closed = plain.get("additionalProperties") is False
        if closed and len(patterns) == 1 and not {"properties", "propertyNames"} & plain.keys():
            ((pattern, value),) = patterns.items()
            names = {"propertyNames": {"pattern": pattern}, "additionalProperties": value}
            return self._with_open_keys(plain | names | {"patternProperties": None})
        self.relax("patternProperties")
        options = [*patterns.values(), plain.get("additionalProperties", True)]
        return plain | {"additionalProperties": {"anyOf": options}}

    def _plain(self, plain: Plain) -> str | None:
        kind = plain["type"]
        if "enum" in plain:
            return self._constants(plain["enum"])
        if kind in ("boolean", "null"):
            return self._constants([None] if kind == "null" else [True, False])
        if kind == "string":
            return scalars.string(self._lark, plain, self._notation, self.relax)
        if kind == "array":
            return self._array(plain)
        return self._object(plain) if kind == "object" else scalars.number(self._lark, plain)

    def _constants(self, values: list[Any]) -> str:
        lark, notation = self._lark, self._notation
        texts, rules = [], []
        for value in values:
            if isinstance(value, str) and notation.fence:
                fence = lark.literal(notation.fence)
                rules.append(lark.join(*fence, quote(value), *fence))
            elif isinstance(value, str):
                texts.append(scalars.quoted(value, notation))
            elif isinstance(value, list | dict):
                rules.append(str(self._plain(_exactly(value))))
            elif value is None or isinstance(value, bool):
                texts += map(quote, _WORDS[value][: 1 if notation == JSON else 2])
            else:
                texts.append(quote(json.dumps(value)))
        return lark.rule(*rules, *([lark.lexeme(either(texts))] if texts else []))

    def _array(self, plain: Plain) -> str | None:
        lark = self._lark
        least, most = int(plain.get("minItems", 0)), plain.get("maxItems")
        heads = [self.value(schema) for schema in plain.get("prefixItems", ())]
        item = self.value(plain.get("items", True))
        if None in (*heads, item):
            room = [*heads, item].index(None)
            most = room if most is None else min(most, room)
        if most is not None and most < least:
            return None
        comma = lark.lexeme(BLANK, '","', BLANK)
        heads = (heads or [item])[: None if most is None else int(most)]
        inside = ""
        if most is None or most > len(heads):
            spare = "" if most is None else int(most) - len(heads)
            inside = f"({comma} {item}){{{max(least - len(heads), 0)},{spare}}}"
        for index, head in reversed(list(enumerate(heads))):
            trailing = f"{comma}?" if self._notation.python and not index else ""
            inside = f"({comma if index else ''} {head} {inside} {trailing})" + "?" * (
                index >= least
            )
        return lark.rule(
            f"{lark.lexeme(quote('['), BLANK)} {inside} {lark.lexeme(BLANK, quote(']'))}"
        )

    def _object(self, plain: Plain) -> str | None:
        lark, notation = self._lark, self._notation
        known = [*plain.get("properties", ()), *plain.get("required", ())]

        def spelled(key: str) -> Text:
            return quote(key) if notation.fence else scalars.quoted(key, notation)

        def write(key: str | None, schema: Schema) -> str | None:
            if not (value := self.value(schema)):
                return None
            if key is not None:
                return f"{self.key(spelled(key))} {value}"
            if "propertyNames" in plain and not known and not notation.fence:
                name = self.value({"allOf": [{"type": "string"}, plain["propertyNames"]]})
                return name and f"BLANK {name} {lark.lexeme(BLANK, quote(':'), BLANK)} {value}"
            name = r"/[^\s:,{}\[\]<]([^:,{}\[\]<]*[^\s:,{}\[\]<])?/"
            name = name if notation.fence else scalars.quoted_string(notation)
            return f"{self.key(excluding(name, map(spelled, known)))} {value}"

        inside = self.members(plain, write, self.comma())
        return inside and lark.rule(f'"{{" {inside} {lark.lexeme(BLANK, quote("}"))}')


def excluding(text: str, others: Iterable[str]) -> Text:
    others = list(others)
    return Text(f"({text} & ~{either(others)})" if others else text)


def _implied(plain: Plain, keyword: str) -> bool:
    """Whether a keyword that we cannot enforce already follows from those that we do."""
    if keyword == "minProperties":
        return bool(plain[keyword] <= len(set(plain.get("required", ()))))
    if keyword == "maxProperties":
        closed = plain.get("additionalProperties") is False and not plain.get("patternProperties")
        return closed and plain[keyword] >= len(plain.get("properties", ()))
    return keyword == "uniqueItems" and plain.get("maxItems", 2) < 2


def _exactly(value: list[Any] | dict[str, Any]) -> Plain:
    if isinstance(value, list):
        parts: Plain = {"prefixItems": [{"const": item} for item in value], "minItems": len(value)}
    else:
        parts = {"properties": {k: {"const": v} for k, v in value.items()}, "required": list(value)}
    return parts | {"type": type_of(value), "items": False, "additionalProperties": False}
