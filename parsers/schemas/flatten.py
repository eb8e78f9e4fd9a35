"""Turns a schema in normal form into plain alternatives: one type each, and no combinators.

This is the one place that works out a schema's types, for the grammar and for the parser.
"""

from itertools import combinations
from typing import Any, TypeAlias

from parsers.schemas import TYPES, Schema, as_list, resolve, type_of
from parsers.schemas.limits import WorkBudget
from parsers.schemas.normal import Relax

Plain: TypeAlias = dict[str, Any]

_BY_TYPE = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems"},
    "object": {
        *("properties", "required", "additionalProperties", "patternProperties", "propertyNames"),
        *("minProperties", "maxProperties"),
    },
}
_BY_TYPE["integer"] = _BY_TYPE["number"]
_CONSTRAINTS = set().union(*_BY_TYPE.values())


class Flattener:
    def __init__(self, root: Schema, relax: Relax, budget: WorkBudget) -> None:
        self.root = root
        self._relax = relax
        self._spend = budget.spend

    def alternatives(self, schema: Schema) -> list[Plain]:
        """An alternative with no "type" takes any value. An empty list takes none."""
        if isinstance(schema, bool):
            return [{}] if schema else []
        result = self._own(schema)
        if "$ref" in schema:
            result = self._both(result, self.alternatives(resolve(schema["$ref"], self.root)))
        for part in schema.get("allOf", ()):
            result = self._both(result, self.alternatives(part))
        for keyword in ("anyOf", "oneOf"):
            if keyword in schema:
                options = [self._both(result, self.alternatives(part)) for part in schema[keyword]]
                if keyword == "oneOf" and not self._exclusive(options):
                    self._relax("oneOf")
                result = [plain for option in options for plain in option]
        return result

    def _own(self, schema: Plain) -> list[Plain]:
        self._spend(1 + len(schema) // 20 + len(schema.get("enum", ())) // 4)
        own = {keyword: value for keyword, value in schema.items() if keyword in _CONSTRAINTS}
        if not own and "enum" not in schema and "type" not in schema:
            return [{}]
        kinds = set(as_list(schema["type"])) if "type" in schema else set(TYPES)
        plains = []
        for kind in sorted(kinds - {"integer"} if "number" in kinds else kinds):
            plain = {"type": kind} | {k: v for k, v in own.items() if k in _BY_TYPE.get(kind, ())}
            if "enum" in schema:
                plain["enum"] = [value for value in schema["enum"] if _is(value, kind)]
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
        lists = "properties", "required", "prefixItems"
        self._spend(sum(len(side.get(key, ())) for side in (a, b) for key in lists))
        self._spend(len(a.get("enum", ())) * len(b.get("enum", ())) // 100)
        kinds = {a["type"], b["type"]}
        if len(kinds) > 1 and kinds != {"integer", "number"}:
            return None
        merged = a | b | {"type": min(kinds)}
        for key in (a.keys() & b.keys()) - {"type", "properties", "prefixItems"}:
            x, y = a[key], b[key]
            if key == "enum":
                merged[key] = [value for value in x if value in y]
            elif key == "required":
                merged[key] = list(dict.fromkeys(x + y))
            elif key in ("items", "additionalProperties", "propertyNames"):
                merged[key] = {"allOf": [x, y]}
            elif "min" in key.lower() or "max" in key.lower():
                merged[key] = max(x, y) if "min" in key.lower() else min(x, y)
            elif x != y:
                self._relax(key)
        if "properties" in merged:
            keys = a.get("properties", {}) | b.get("properties", {})
            merged["properties"] = {
                key: {"allOf": [member(a, key), member(b, key)]} for key in keys
            }
        if "prefixItems" in merged:
            places = range(max(len(side.get("prefixItems", ())) for side in (a, b)))
            merged["prefixItems"] = [{"allOf": [item(a, at), item(b, at)]} for at in places]
        # Each side's `additionalProperties` depends on its own patterns, which a merge cannot keep.
        if "patternProperties" in merged and all("additionalProperties" in side for side in (a, b)):
            self._relax("patternProperties")
        if "enum" in merged:
            merged["enum"] = [value for value in merged["enum"] if _is(value, merged["type"])]
        return None if merged.get("enum") == [] else merged

    def _exclusive(self, options: list[list[Plain]]) -> bool:
        plains = [plain for option in options for plain in option]
        if all("enum" in p and p["type"] not in ("array", "object") for p in plains):
            # This is how an enum with a title for each value is written, and it may be long.
            values = [(p["type"] == "boolean", value) for p in plains for value in set(p["enum"])]
            return len(values) == len(set(values))
        pairs = ((a, b) for x, y in combinations(options, 2) for a in x for b in y)
        return all(self._disjoint(a, b) for a, b in pairs)

    def _disjoint(self, a: Plain, b: Plain) -> bool:
        if (merged := self._merge(a, b)) is None:
            return True
        return any(not self.alternatives(member(merged, k)) for k in merged.get("required", ()))


def named_keys(plain: Plain) -> list[str]:
    return list(dict.fromkeys([*plain.get("properties", ()), *plain.get("required", ())]))


def member(plain: Plain, key: str) -> Schema:
    return plain.get("properties", {}).get(key, plain.get("additionalProperties", True))


def item(plain: Plain, index: int) -> Schema:
    heads = plain.get("prefixItems", ())
    return heads[index] if index < len(heads) else plain.get("items", True)


def closed(plain: Plain) -> Plain:
    """A function takes only the parameters that it names, unless its schema says otherwise."""
    if "properties" not in plain or "additionalProperties" in plain:
        return plain
    named = {key: True for key in plain.get("required", ()) if key not in plain["properties"]}
    return plain | {"properties": plain["properties"] | named, "additionalProperties": False}


def _is(value: Any, kind: str) -> bool:
    own = type_of(value)
    if {own, kind} == {"integer", "number"}:
        return kind == "number" or value.is_integer()
    return own == kind
