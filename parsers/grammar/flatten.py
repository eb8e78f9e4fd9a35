"""Turns a schema into a list of plain alternatives: one type each, and no $ref or combinators."""

from collections.abc import Callable
from itertools import combinations
from typing import Any, TypeAlias

from parsers.schemas import TYPES, Schema, as_list, own_types, resolve, type_of

Plain: TypeAlias = dict[str, Any]
Relax: TypeAlias = Callable[[str], None]  # told of each keyword that will not be enforced

_BY_TYPE = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"},
    "object": {
        *("properties", "required", "additionalProperties", "patternProperties", "propertyNames"),
        *("minProperties", "maxProperties", "dependentRequired", "dependentSchemas"),
        "dependencies",
    },
}
_BY_TYPE["integer"] = _BY_TYPE["number"]
_CONSTRAINTS = set().union(*_BY_TYPE.values())
_UNENFORCEABLE = ("not", "if", "unevaluatedItems", "unevaluatedProperties", "$dynamicRef")


class Flattener:
    def __init__(self, root: Schema, relax: Relax, spend: Callable[[int], None]) -> None:
        self._root = root
        self._relax = relax
        self._spend = spend

    def alternatives(self, schema: Schema) -> list[Plain]:
        """An alternative with no "type" takes any value. An empty list takes none."""
        if isinstance(schema, bool):
            return [{}] * schema
        for keyword in _UNENFORCEABLE:
            if schema.get(keyword) is not None:
                self._relax(keyword)
        result = self._own(schema)
        if schema.get("$ref"):
            result = self._both(result, self.alternatives(resolve(schema["$ref"], self._root)))
        for part in schema.get("allOf") or ():
            result = self._both(result, self.alternatives(part))
        for keyword in ("anyOf", "oneOf"):
            if parts := schema.get(keyword):
                options = [self._both(result, self.alternatives(part)) for part in parts]
                if keyword == "oneOf" and not self._exclusive(options):
                    self._relax("oneOf")
                result = [plain for option in options for plain in option]
        return [*result, {"type": "null"}] if schema.get("nullable") is True else result

    def _own(self, schema: Plain) -> list[Plain]:
        self._spend(1 + len(schema) // 20 + len(schema.get("enum") or ()) // 4)
        own = {k: v for k, v in schema.items() if k in _CONSTRAINTS and v is not None}
        if isinstance(own.get("items"), list):  # draft 7's way to write a tuple
            own |= {"prefixItems": own["items"], "items": schema.get("additionalItems", True)}
        for bound, flag in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
            if isinstance(own.get(flag), bool) and own.pop(flag) and bound in own:  # draft 4
                own[flag] = own.pop(bound)
        values = [schema["const"]] if "const" in schema else schema.get("enum")
        if not own and values is None and not schema.get("type"):
            return [{}]
        kinds = set(as_list(schema.get("type") or [])) or own_types(schema) or set(TYPES)
        plains = []
        for kind in sorted(kinds - {"integer"} if "number" in kinds else kinds):
            plain = {"type": kind} | {k: v for k, v in own.items() if k in _BY_TYPE.get(kind, ())}
            if values is not None:
                plain["enum"] = [value for value in values if _is(value, kind)]
            if plain.get("enum") != []:
                plains.append(plain)
        return plains

    def _both(self, first: list[Plain], second: list[Plain]) -> list[Plain]:
        merged = (self._merge(a, b) for a in first for b in second)
        return [plain for plain in merged if plain is not None]

    def _merge(self, a: Plain, b: Plain) -> Plain | None:
        self._spend(1)
        if not a or not b:
            return a or b
        self._spend(
            sum(len(side.get(key, ())) for side in (a, b) for key in ("properties", "required"))
        )
        self._spend(len(a.get("enum", ())) * len(b.get("enum", ())) // 100)
        kinds = {a["type"], b["type"]}
        if len(kinds) > 1 and kinds != {"integer", "number"}:
            return None
        merged = a | b | {"type": min(kinds)}
        for key in (a.keys() & b.keys()) - {"type", "properties"}:
            x, y = a[key], b[key]
            if key == "enum":
                merged[key] = [value for value in x if value in y]
            elif key == "required":
                merged[key] = x + y
            elif key in ("items", "additionalProperties", "propertyNames"):
                merged[key] = {"allOf": [x, y]}
            elif "min" in key.lower() or "max" in key.lower():
                merged[key] = max(x, y) if "min" in key.lower() else min(x, y)
            elif x != y:
                self._relax(key)
        if "properties" in merged:
            merged["properties"] = {
                key: {"allOf": [_member(a, key), _member(b, key)]}
                for key in a.get("properties", {}) | b.get("properties", {})
            }
        if "enum" in merged:
            merged["enum"] = [value for value in merged["enum"] if _is(value, merged["type"])]
        return None if merged.get("enum") == [] else merged

    def _exclusive(self, options: list[list[Plain]]) -> bool:
        pairs = ((a, b) for x, y in combinations(options, 2) for a in x for b in y)
        return all(self._disjoint(a, b) for a, b in pairs)

    def _disjoint(self, a: Plain, b: Plain) -> bool:
        merged = self._merge(a, b)
        members = (_member(merged or {}, key) for key in (merged or {}).get("required", ()))
        return merged is None or any(not self.alternatives(member) for member in members)


def _member(plain: Plain, key: str) -> Schema:
    return plain.get("properties", {}).get(key, plain.get("additionalProperties", True))


def _is(value: Any, kind: str) -> bool:
    own = type_of(value)
    if {own, kind} == {"integer", "number"}:
        return kind == "number" or value.is_integer()
    return own == kind
