"""JSON Schemas: one normal form, from which the grammar, the parser and the validator all work."""

from dataclasses import dataclass
from typing import Any, TypeAlias
from urllib.parse import unquote

Schema: TypeAlias = Any  # an object, true or false

TYPES = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})
ANY_OBJECT = {"type": "object"}


class SchemaError(ValueError):
    """A schema is invalid, or asks for what cannot be enforced. It is the request's fault."""


class AnswerSchemaError(SchemaError):
    """The schema is the answer's, and not a tool's."""


class SchemaLimitError(SchemaError):
    """The request's schemas are too large to compile, so relaxing a keyword would not help."""


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Schema
    description: str = ""
    strict: bool = False


@dataclass(frozen=True)
class Answer:
    """What a reply's content must be."""

    schema: Schema
    strict: bool = False
    quoted: bool = True  # If not, the schema is a string's, and the content is that string itself.
    field: str = "response_format"  # where the request asked for it


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def type_of(value: Any) -> str:
    names = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
    return "null" if value is None else names.get(type(value), "object")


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
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            if value.get("$anchor") == anchor:
                return value
            pending += value.values()
        elif isinstance(value, list):
            pending += value
    raise LookupError(anchor)
