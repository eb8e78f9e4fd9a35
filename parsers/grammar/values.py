"""The grammar of a value that fits a schema, in any notation.

llguidance's own JSON fixes the order of keys and knows one notation, so structure is built here.
A rule of None means that no value can fit.
"""

import json
from collections.abc import Callable, Iterable
from enum import Enum, auto
from itertools import islice
from typing import Any

from parsers.grammar import scalars
from parsers.grammar.lark import BLANK, NOTHING, Lark, Text, either, quote
from parsers.grammar.members import Member, Members, Punctuation, Step, members, sequence
from parsers.schemas import Schema, limits, type_of
from parsers.schemas.flatten import Flattener, Plain, named_keys
from parsers.schemas.normal import relaxer
from parsers.schemas.validation import validator
from parsers.shapes import JSON, Literals

# Writes one member, given its key (None for any but the known ones) and its value's schema.
MemberRule = Callable[[str | None, Schema], Member | None]

_ANY = tuple({"type": kind} for kind in ("string", "number", "boolean", "null", "array", "object"))
_WORDS = {True: ("true", "True"), False: ("false", "False"), None: ("null", "None")}
_BARE_KEY = r'/[^\s:,{}\[\]<"]([^:,{}\[\]<]*[^\s:,{}\[\]<])?/'
DEEPEST = 16  # Rules nested deeper are built later, so that a chain cannot exhaust the stack.
_UNENFORCEABLE = ("uniqueItems", "minProperties", "maxProperties")


class _BrokenPromiseError(Exception):
    """Its argument is the key of a schema that was taken to hold a value, and holds none."""


class Order(Enum):
    FREE = auto()
    STRICT = auto()  # the schema's order, and no keyword is relaxed
    SCHEMA_IF_ALL_REQUIRED = auto()  # where a fixed order cannot make the model skip a key


class ValueGrammar:
    """`root` is in normal form. Keywords that are relaxed are added to `relaxed`."""

    def __init__(
        self, lark: Lark, root: Schema, notation: Literals, order: Order, relaxed: set[str]
    ) -> None:
        self._relaxed = [relaxed]  # a stack, with a set for each shared rule being built
        self._lark = lark
        self._notation = notation
        self._order = order
        self._flattener = Flattener(root, self.relax, lark.budget)
        self._recursive: dict[str, str | None] = {}
        self._promised: set[str] = set()  # Their rules were named before they were known to exist.
        self._postponed: list[tuple[str, Schema]] = []
        self._depth = 0

    def relax(self, keyword: str) -> None:
        relaxer(self._order is Order.STRICT, self._relaxed[-1])(keyword)

    def alternatives(self, schema: Schema) -> list[Plain]:
        """Plain alternatives, each with a type and only keywords that can be enforced."""
        plains = self._flattener.alternatives(schema)
        limits.check(
            sum(map(_width, plains)), limits.WIDTH, "properties or alternatives in one place"
        )
        open_ended = sum("enum" not in plain for plain in plains)
        limits.check(open_ended, limits.ALTERNATIVES, "alternatives that are not constants")
        texts = (v for p in plains for v in [*named_keys(p), *p.get("enum", ())] if type(v) is str)
        longest = max(map(len, texts), default=0)
        limits.check(longest, limits.CONSTANT_LENGTH, "characters in a name or a constant")
        checked = (self._checked(plain) for plain in (_ANY if {} in plains else plains))
        return [plain for plain in checked if plain is not None]

    def value(self, schema: Schema) -> str | None:
        key = repr(schema)
        self._lark.budget.spend(len(key) // 200)
        if schema in (True, {}) or "$ref" in key:
            return self._recursive_value(key, schema)
        # Without references a schema means the same in every tool, and most are much alike.
        shared, known = (key, type(self), self._notation, self._order), self._lark.values
        if shared not in known:
            self._relaxed.append(set())
            known[shared] = self.one_of(self.alternatives(schema)), self._relaxed.pop()
        rule, relaxed = known[shared]
        self._relaxed[-1] |= relaxed
        return rule

    def _recursive_value(self, key: str, schema: Schema) -> str | None:
        if key in self._recursive:
            self._promised.add(key)
        elif not self._depth:
            self._define_all(key, schema)
        else:
            self._recursive[key] = self._lark.reserve()
            if self._depth < DEEPEST:
                self._define(key, schema)
            else:
                self._promised.add(key)
                self._postponed.append((key, schema))
        return self._recursive[key]

    def _define_all(self, key: str, schema: Schema) -> None:
        """If a rule that others already name turns out to hold no value, they are built again."""
        known = len(self._recursive)
        while key not in self._recursive:
            try:
                with self._lark.transaction():
                    self._recursive[key] = self._lark.reserve()
                    self._postponed = [(key, schema)]
                    while self._postponed:
                        self._define(*self._postponed.pop())
            except _BrokenPromiseError as broken:
                self._recursive = dict(islice(self._recursive.items(), known)) | {
                    broken.args[0]: None
                }
                self._promised, self._depth, known = set(), 0, known + 1

    def _define(self, key: str, schema: Schema) -> None:
        self._depth += 1
        rule = self.one_of(self.alternatives(schema))
        self._depth -= 1
        if rule:
            self._lark.define(str(self._recursive[key]), [rule])
        elif key in self._promised:
            raise _BrokenPromiseError(key)
        else:
            self._recursive[key] = None

    def one_of(self, plains: Iterable[Plain]) -> str | None:
        rules = [rule for plain in plains if (rule := self._plain(plain))]
        return self._lark.rule(*rules) if rules else None

    def members(self, plain: Plain, write: MemberRule, marks: Punctuation) -> Members | None:
        required = dict.fromkeys(plain.get("required", ()))
        other = plain.get("additionalProperties", True)
        properties = plain.get("properties", {})
        known = []
        for key in named_keys(plain):
            self._lark.budget.spend()
            if member := write(key, properties.get(key, other)):
                known.append(member._replace(required=key in required))
            elif key in required:
                return None
        ordered = self._order is Order.STRICT or (
            self._order is Order.SCHEMA_IF_ALL_REQUIRED and all(m.required for m in known)
        )
        return members(self._lark, known, write(None, other), marks, ordered)

    def separated(
        self, plain: Plain, write: Callable[[str | None, Schema], str | None]
    ) -> str | None:
        """An object's members with commas between them."""
        comma = self._lark.lexeme(BLANK, '","')

        def member(key: str | None, schema: Schema) -> Member | None:
            rule = write(key, schema)
            return Member(rule, more=comma) if rule else None

        if (found := self.members(plain, member, Punctuation())) is None:
            return None
        return found.rule(trailing=f"{comma}?" if self._notation.python else "")

    def items(self, plain: Plain, lead: str, comma: str) -> str | None:
        """An array's items. `lead` stands before each, and `comma` between them."""
        least, most = plain.get("minItems", 0), plain.get("maxItems")
        heads = [self.value(schema) for schema in plain.get("prefixItems", ())]
        item = self.value(plain.get("items", True))
        if None in (*heads, item):
            room = [*heads, item].index(None)
            most = room if most is None else min(most, room)
        if most is not None and most < least:
            return None
        heads = (heads or [item])[:most]
        steps = [
            Step(f"{lead} {head} {comma}", f"{lead} {head}" if count >= least else None)
            for count, head in enumerate(heads, start=1)
        ]
        if most is None or most > len(heads):
            spare = "" if most is None else most - len(heads)
            more = f"({comma} {lead} {item}){{{max(least - len(heads), 0)},{spare}}}"
            steps[-1] = Step("", f"{lead} {heads[-1]} {more}")
        if (some := sequence(self._lark, steps)) is None:
            return NOTHING
        trailing = f"{comma}?" if self._notation.python else ""
        return f"({some} {trailing}){'' if least else '?'}"

    def key(self, key: str, sign: str = ":") -> str:
        return self._lark.lexeme(BLANK, key, BLANK, quote(sign), BLANK)

    def _checked(self, plain: Plain) -> Plain | None:
        kind = plain["type"]
        others = {k: v for k, v in plain.items() if k != "enum"}
        if len(others) == 1:
            return plain
        if "enum" in plain:
            self._lark.budget.spend(scalars.CHECK_WORK + len(plain["enum"]))
            values = list(filter(validator(others, self._flattener.root).is_valid, plain["enum"]))
            return {"type": kind, "enum": values} if values else None
        if kind in ("object", "array"):
            for keyword in _UNENFORCEABLE:
                if plain.get(keyword, False) is not False and not _implied(plain, keyword):
                    self.relax(keyword)
            return self._with_open_keys(plain)
        self._lark.budget.spend(scalars.CHECK_WORK)
        return scalars.enforceable(others, self.relax)

    def _with_open_keys(self, plain: Plain) -> Plain:
        """A map with one pattern for its keys is enforced, as "propertyNames"."""
        patterns, names = plain.get("patternProperties"), plain.get("propertyNames", True)
        if names in (True, {}, {"type": ["string"]}):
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
        texts, fenced, rules = [], [], []
        for value in values:
            if isinstance(value, str) and notation.fence:
                fenced.append(quote(value))
            elif isinstance(value, str):
                texts.append(scalars.quoted(value, notation))
            elif isinstance(value, list | dict):
                rules.append(str(self.one_of(self.alternatives(exactly(value)))))
            elif value is None or isinstance(value, bool):
                texts += map(quote, _WORDS[value][: 1 if notation == JSON else 2])
            else:
                texts.append(quote(json.dumps(value)))
        if fenced:
            fence = lark.literal(notation.fence)
            rules.append(lark.join(*fence, either(fenced), *fence))
        return lark.rule(*rules, *([lark.lexeme(either(texts))] if texts else []))

    def _array(self, plain: Plain) -> str | None:
        lark = self._lark
        if (inside := self.items(plain, "", lark.lexeme(BLANK, '","', BLANK))) is None:
            return None
        opener, closer = lark.lexeme(quote("["), BLANK), lark.lexeme(BLANK, quote("]"))
        return lark.rule(f"{opener} {inside} {closer}")

    def _object(self, plain: Plain) -> str | None:
        lark, notation = self._lark, self._notation
        known = named_keys(plain)

        def spelled(key: str) -> Text:
            if not notation.fence:
                return scalars.quoted(key, notation)
            return either([quote(key), scalars.quoted(key, JSON)])

        def write(key: str | None, schema: Schema) -> str | None:
            if not (value := self.value(schema)):
                return None
            if key is not None:
                return f"{self.key(spelled(key))} {value}"
            if "propertyNames" in plain and not known and not notation.fence:
                names = self.value({"allOf": [{"type": "string"}, plain["propertyNames"]]})
                return names and f"BLANK {names} {lark.lexeme(BLANK, quote(':'), BLANK)} {value}"
            name: str = scalars.quoted_string(notation)
            if notation.fence:
                name = either([_BARE_KEY, name])
            return f"{self.key(excluding(name, map(spelled, known)))} {value}"

        inside = self.separated(plain, write)
        return inside and lark.rule(f'"{{" {inside} {lark.lexeme(BLANK, quote("}"))}')


def excluding(text: str, others: Iterable[str]) -> Text:
    others = list(others)
    return Text(f"({text} & ~{either(others)})" if others else text)


def _width(plain: Plain) -> int:
    """How many ways the parser may have to follow at once. An `enum` of scalars is one lexeme."""
    structures = plain.get("enum", ()) if plain.get("type") in ("array", "object") else ()
    return max(len(named_keys(plain)), len(structures), 1)


def _implied(plain: Plain, keyword: str) -> bool:
    """Whether a keyword that we cannot enforce already follows from those that we do."""
    if keyword == "minProperties":
        return bool(plain[keyword] <= len(set(plain.get("required", ()))))
    if keyword == "maxProperties":
        closed = plain.get("additionalProperties") is False and not plain.get("patternProperties")
        return closed and plain[keyword] >= len(plain.get("properties", ()))
    return keyword == "uniqueItems" and plain.get("maxItems", 2) < 2


def _constant(value: Any) -> Schema:
    return {"type": type_of(value), "enum": [value]}


def exactly(value: list[Any] | dict[str, Any]) -> Plain:
    if isinstance(value, list):
        parts: Plain = {"prefixItems": [_constant(item) for item in value], "minItems": len(value)}
    else:
        parts = {"properties": {k: _constant(v) for k, v in value.items()}, "required": list(value)}
    return parts | {"type": type_of(value), "items": False, "additionalProperties": False}
