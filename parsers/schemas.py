"""Reading JSON Schemas: whether one is valid, where a $ref leads, and what types it allows."""

import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias
from urllib.parse import unquote

Schema: TypeAlias = Any  # an object, true or false

LONGEST_PATTERN = 8192
TYPES = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})
_HOLDS_ONE = {
    *("additionalProperties", "additionalItems", "propertyNames", "contains", "not"),
    *("if", "then", "else", "unevaluatedItems", "unevaluatedProperties"),
}
_HOLDS_LIST = {"anyOf", "oneOf", "allOf", "prefixItems"}
_HOLDS_MAP = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
_COUNTS = {f"{end}{what}" for end in ("min", "max") for what in ("Length", "Items", "Properties")}
_KINDS: dict[str, tuple[tuple[type, ...], str]] = {
    **dict.fromkeys(_HOLDS_LIST | {"enum", "required"}, ((list,), "an array")),
    **dict.fromkeys(_HOLDS_MAP, ((dict,), "an object")),
    **dict.fromkeys(("$ref", "pattern", "format"), ((str,), "a string")),
    **dict.fromkeys(_COUNTS | {"minimum", "maximum", "multipleOf"}, ((int, float), "a number")),
    **dict.fromkeys(("exclusiveMinimum", "exclusiveMaximum"), ((int, float, bool), "a number")),
    "type": ((str, list), "a string or an array"),
}


class SchemaError(ValueError):
    """A schema is invalid, or asks for what cannot be enforced. It is the request's fault."""


class AnswerSchemaError(SchemaError):
    """The schema is the answer's, and not a tool's."""


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Schema
    description: str = ""
    strict: bool = False


def check(root: Schema) -> None:
    """Raises SchemaError for an invalid schema. A keyword whose value is null counts as absent."""
    pending, seen = [("#", root)], set()
    while pending:
        path, schema = pending.pop()
        if isinstance(schema, bool) or id(schema) in seen:
            continue
        seen.add(id(schema))
        if not isinstance(schema, dict):
            raise SchemaError(f"{path} must be a schema, which is an object")
        for keyword, value in schema.items():
            if value is not None and (fault := _fault(keyword, value)):
                raise SchemaError(f"{path}/{keyword} must be {fault}")
        pending += _children(path, schema)
        if reference := schema.get("$ref"):
            pending.append((reference, resolve(reference, root)))


def _fault(keyword: str, value: Any) -> str | None:
    if keyword not in _KINDS:
        return None
    kinds, wanted = _KINDS[keyword]
    if type(value) not in kinds:
        return wanted
    if keyword == "type" and not all(isinstance(t, str) and t in TYPES for t in as_list(value)):
        return f"one of {', '.join(sorted(TYPES))}, not {value!r:.40}"
    if keyword == "required" and not all(isinstance(key, str) for key in value):
        return "an array of strings"
    if keyword in _COUNTS and (value < 0 or value % 1):
        return "a whole number, zero or more"
    if keyword in ("pattern", "format") and len(value) > LONGEST_PATTERN:
        return f"at most {LONGEST_PATTERN} characters long"
    if keyword == "pattern" and not _is_regex(value):
        return "a regular expression"
    if keyword == "multipleOf" and value <= 0:
        return "more than zero"
    return "a non-empty array" if keyword.endswith("Of") and not value else None


def _is_regex(pattern: str) -> bool:
    """Python's dialect is not JSON Schema's, so only faults that every dialect has are counted."""
    try:
        with warnings.catch_warnings(action="ignore"):
            re.compile(pattern)
    except re.error as error:
        return not error.msg.startswith(("missing ),", "unbalanced", "unterminated character set"))
    except (RecursionError, OverflowError, ValueError):
        return False
    return True


def _children(path: str, schema: dict[str, Any]) -> Iterator[tuple[str, Schema]]:
    for keyword, value in schema.items():
        if value is None:
            continue
        if keyword in _HOLDS_MAP:
            yield from ((f"{path}/{keyword}/{key}", child) for key, child in value.items())
        elif keyword in _HOLDS_LIST or (keyword == "items" and isinstance(value, list)):
            yield from ((f"{path}/{keyword}/{index}", child) for index, child in enumerate(value))
        elif keyword in _HOLDS_ONE or keyword == "items":
            yield f"{path}/{keyword}", value


def resolve(reference: str, root: Schema) -> Schema:
    """Only references within the schema are followed: nothing is ever fetched."""
    base, _, fragment = reference.partition("#")
    if not base or base == root.get("$id"):
        try:
            if fragment[:1] not in ("", "/"):
                return _anchored(fragment, root)
            target = root
            for step in unquote(fragment).split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                target = target[int(key) if isinstance(target, list) else key]
        except (LookupError, TypeError, ValueError, AttributeError):
            pass
        else:
            return target
    raise SchemaError(f"$ref {reference!r:.200} leads to nothing in this schema")


def _anchored(anchor: str, root: Schema) -> Schema:
    pending = [root]
    while True:
        if isinstance(schema := pending.pop(), dict):
            if anchor == schema.get("$anchor"):
                return schema
            pending += (child for _, child in _children("", schema))


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def type_of(value: Any) -> str:
    names = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
    return "null" if value is None else names.get(type(value), "object")


def branches(schema: Schema, root: Schema) -> Iterator[dict[str, Any]]:
    """A schema, and all that it takes in through $ref, anyOf, oneOf and allOf."""
    pending, seen = [schema], set()
    while pending:
        if isinstance(schema := pending.pop(), dict) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            pending += (
                part for key in ("anyOf", "oneOf", "allOf") for part in schema.get(key) or ()
            )
            if schema.get("$ref"):
                pending.append(resolve(schema["$ref"], root))


def parameter_types(root: Schema, key: str) -> set[str]:
    """The types that a parameter may have. Empty if the schema does not say."""
    owners = list(branches(root, root))
    declared = [o["properties"][key] for o in owners if key in (o.get("properties") or ())]
    others = (owner.get("additionalProperties") for owner in owners)
    known: dict[int, frozenset[str]] = {}
    options = [_types(schema, root, known) for schema in declared or filter(None, others)]
    return set().union(*(types for types in options if types != TYPES))


def _types(schema: Schema, root: Schema, known: dict[int, frozenset[str]]) -> frozenset[str]:
    if not isinstance(schema, dict):
        return TYPES if schema else frozenset()
    if id(schema) not in known:
        known[id(schema)] = frozenset()  # a reference back to itself adds nothing
        types = frozenset(own_types(schema)) or TYPES
        types |= {"integer"} if "number" in types else set()
        referred = [resolve(schema["$ref"], root)] if schema.get("$ref") else []
        for part in referred + (schema.get("allOf") or []):
            types &= _types(part, root, known)
        for options in filter(None, (schema.get("anyOf"), schema.get("oneOf"))):
            types &= frozenset().union(*(_types(option, root, known) for option in options))
        known[id(schema)] = types | {"null"} if schema.get("nullable") is True else types
    return known[id(schema)]


def own_types(schema: dict[str, Any]) -> set[str]:
    """The types that a schema names itself, or implies by its values or keywords."""
    if schema.get("type"):
        return set(as_list(schema["type"]))
    if "const" in schema or schema.get("enum"):
        return set(map(type_of, schema.get("enum") or [schema["const"]]))
    implied = {"properties": "object", "items": "array", "pattern": "string"}
    return {kind for keyword, kind in implied.items() if schema.get(keyword)}
