"""What the parser asks of a tool's schema: each value's types, and whether a finished call fits."""

import json
import sys
from collections.abc import Collection
from functools import cached_property
from typing import Any

from jsonschema_rs import ValidationError

from parsers.schemas import Schema, SchemaError, limits
from parsers.schemas.flatten import Flattener, Plain, closed, item, member
from parsers.schemas.normal import relaxer, without
from parsers.schemas.validation import validator


class ValueSchema:
    """The part of a schema in normal form that one value must fit."""

    def __init__(self, schema: Schema, root: Schema) -> None:
        self._schema = schema
        self._root = root

    @cached_property
    def types(self) -> set[str]:
        """Empty if the schema does not say."""
        if {} in self._alternatives:
            return set()
        kinds = {plain["type"] for plain in self._alternatives}
        return kinds | {"integer"} if "number" in kinds else kinds

    def member(self, key: str) -> "ValueSchema":
        options = [member(plain, key) for plain in self._objects]
        for plain in self._objects:
            if key not in plain.get("properties", ()):
                options += plain.get("patternProperties", {}).values()
        return self._any_of(options)

    def item(self, index: int) -> "ValueSchema":
        return self._any_of([item(plain, index) for plain in self._of_type("array")])

    def fits(self, literal: str) -> bool:
        """Whether a JSON text fits. One too deep to validate safely is left to the grammar."""
        try:
            value = _read(literal)
        except ValueError:  # An integer is too long.
            return False
        except RecursionError:
            return True
        return _is_too_deep(value) or validator(self._schema, self._root).is_valid(value)

    @cached_property
    def _alternatives(self) -> list[Plain]:
        try:
            return Flattener(self._root, relaxer(False), limits.WorkBudget()).alternatives(
                self._schema
            )
        except (SchemaError, RecursionError):
            return [{}]

    @cached_property
    def _objects(self) -> list[Plain]:
        return self._of_type("object")

    def _of_type(self, kind: str) -> list[Plain]:
        return [plain for plain in self._alternatives if plain.get("type", kind) == kind]

    def _any_of(self, options: list[Schema]) -> "ValueSchema":
        return ValueSchema({"anyOf": options or [True]}, self._root)


class Parameters(ValueSchema):
    def __init__(self, schema: Schema) -> None:
        super().__init__(schema, schema)

    def lacks_required(self, keys: Collection[str]) -> bool:
        return all(any(k not in keys for k in p.get("required", ())) for p in self._objects)

    def fault(self, literal: str) -> str | None:
        """Why a JSON text does not fit, or None if it does."""
        if not self.fits(literal):
            return self._explain(literal)
        try:
            keys = json.loads(literal)
        except RecursionError:
            return None
        for key in keys:
            if all(
                member(plain, key) is False and "patternProperties" not in plain
                for plain in self._objects
            ):
                return f"it has no parameter {key!r:.200}"
        return None

    def _explain(self, literal: str) -> str:
        """References are not followed: through them, an error can take exponential time to word."""
        try:
            validator(without(self._schema, {"$ref", "$defs"})).validate(_read(literal))
        except ValidationError as error:
            path = "/".join(map(str, error.instance_path))
            return f"{error.message:.300} (at #/{path:.200})"
        except ValueError:
            return "a number is too large"
        return "a value does not fit the schema that its `$ref` names"

    @cached_property
    def _objects(self) -> list[Plain]:
        return [closed(plain) for plain in self._of_type("object")] or [{}]


def _read(literal: str) -> Any:
    """1e999 is a number, but the validator would take its infinity for null."""
    largest = sys.float_info.max
    return json.loads(literal, parse_float=lambda text: max(-largest, min(float(text), largest)))


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(limits.VALUE_DEPTH):
        parts = (v.values() if isinstance(v, dict) else v for v in level if type(v) in (dict, list))
        if not (level := [part for own in parts for part in own]):
            return False
    return True
