"""Puts a schema, as clients write it, into one normal form.

The normal form is valid draft 2020-12. It holds only keywords that constrain a value, `const` is
an `enum`, an implied type is written out, and every `$ref` points into the root's `$defs`.
"""

import re
import warnings
from collections.abc import Callable, Collection
from typing import Any, TypeAlias

from parsers.cancellation import checkpoint
from parsers.schemas import (
    ANY_OBJECT,
    TYPES,
    Schema,
    SchemaError,
    SchemaLimitError,
    as_list,
    limits,
    resolve,
    type_of,
)
from parsers.schemas.references import check_chains
from parsers.schemas.validation import pattern_cost, validator

Relax: TypeAlias = Callable[[str], None]  # is told of each keyword that will not be enforced
Forgive: TypeAlias = Callable[[str], None]  # is told of each fault that is repaired

LARGEST_COUNT = 2**31 - 1  # llguidance reads no more, and no reply is that long.
UNENFORCEABLE = (
    *("not", "if", "unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "contains"),
    *("dependentRequired", "dependentSchemas", "dependencies"),
)
_HOLDS_ONE = {"additionalProperties", "propertyNames", "items"}
_HOLDS_LIST = {"anyOf", "oneOf", "allOf", "prefixItems"}
_HOLDS_MAP = {"properties", "patternProperties"}
_COUNTS = {f"{end}{what}" for end in ("min", "max") for what in ("Length", "Items", "Properties")}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_KINDS: dict[str, tuple[tuple[type, ...], str]] = {
    **dict.fromkeys(_HOLDS_LIST | {"enum", "required"}, ((list,), "an array")),
    **dict.fromkeys(_HOLDS_MAP, ((dict,), "an object")),
    **dict.fromkeys(("$ref", "pattern", "format"), ((str,), "a string")),
    **dict.fromkeys(_COUNTS | _BOUNDS, ((int, float), "a number")),
    "type": ((str, list), "a string or an array"),
    "uniqueItems": ((bool,), "true or false"),
}
_RANGES = (
    *(("minimum", "maximum"), ("minLength", "maxLength")),
    *(("minItems", "maxItems"), ("minProperties", "maxProperties")),
)
_TYPE_NAMES = {name: name for name in TYPES} | {
    **{"str": "string", "int": "integer", "float": "number", "double": "number"},
    **{"bool": "boolean", "list": "array", "tuple": "array", "dict": "object", "none": "null"},
}
_IMPLIED_TYPES = {"properties": "object", "items": "array", "pattern": "string"}
_ANY_CHARACTER = re.compile(r"\\.|\[\^\]")


def relaxer(strict: bool, relaxed: set[str] | None = None) -> Relax:
    """Under `strict`, relaxing a keyword is an error. Otherwise it is added to `relaxed`."""

    def relax(keyword: str) -> None:
        if strict:
            raise SchemaError(
                f"`{keyword}` cannot be enforced as it is used here, and strict is set"
            )
        if relaxed is not None:
            relaxed.add(keyword)

    return relax


def normalise(
    root: Schema, *, strict: bool, forgive: Forgive | None = None, relaxed: set[str] | None = None
) -> Schema:
    """Raises SchemaError for an invalid schema, unless there is a `forgive` to tell."""
    return _Normaliser(root, strict, forgive, relaxer(strict, relaxed)).run()


def without(schema: Schema, keywords: Collection[str]) -> Schema:
    """A schema in normal form, with these keywords relaxed wherever they stand."""
    if not keywords or isinstance(schema, bool):
        return schema
    kept = _map_children(schema, "", lambda child, _: without(child, keywords))
    if "$defs" in kept:
        kept["$defs"] = {name: without(part, keywords) for name, part in kept["$defs"].items()}
    if "patternProperties" in keywords and "patternProperties" in kept:
        options = [*kept["patternProperties"].values(), kept.get("additionalProperties", True)]
        kept["additionalProperties"] = {"anyOf": options}
    return {keyword: value for keyword, value in kept.items() if keyword not in keywords}


class _Normaliser:
    def __init__(self, root: Schema, strict: bool, forgive: Forgive | None, relax: Relax) -> None:
        self._root = root
        self._strict = strict
        self._forgive = forgive
        self._relax = relax
        self._names: dict[str, str] = {}  # the name in $defs of each reference
        self._pending: list[tuple[str, Schema]] = []
        self._pattern_cost = 0

    def run(self) -> Schema:
        schema = self._node(self._root, "#")
        definitions = {}
        while self._pending:  # A list and not recursion, because a chain of references may be long.
            reference, target = self._pending.pop()
            definitions[self._names[reference]] = self._node(target, reference)
        try:
            check_chains(definitions)
        except SchemaLimitError:
            raise
        except SchemaError as error:
            self._fault(f"{error}, so any object is taken" if self._forgive else str(error))
            return ANY_OBJECT
        return schema | {"$defs": definitions} if definitions else schema

    def _fault(self, message: str) -> None:
        if self._forgive is None:
            raise SchemaError(message)
        self._forgive(message)

    def _node(self, raw: Any, path: str) -> Schema:
        checkpoint()
        if isinstance(raw, bool):
            return raw
        if not isinstance(raw, dict):
            self._fault(f"{path} must be a schema, which is an object")
            return {"type": raw} if isinstance(raw, str) and raw in TYPES else True
        given = _modernised(raw)
        for keyword in UNENFORCEABLE:
            if keyword in given:
                self._relax(keyword)
        node = self._valid_keywords(given, path)
        if given.keys() & {"if", "dependentSchemas", "dependencies"}:
            node.setdefault("additionalProperties", True)  # What is relaxed may name more of them.
        self._follow_reference(node)
        self._keep_enforceable(node)
        if self._forgive:
            self._drop_contradictions(node, path)
        if "type" not in node and (implied := _implied_types(node)):
            node["type"] = implied
        node = _map_children(node, path, self._node)
        if not self._strict and "oneOf" in node:  # Only strict promises that one branch alone fits.
            node["allOf"] = [*node.get("allOf", ()), {"anyOf": node.pop("oneOf")}]
        return {"anyOf": [node, {"type": "null"}]} if raw.get("nullable") is True else node

    def _valid_keywords(self, given: dict[str, Any], path: str) -> dict[str, Any]:
        node: dict[str, Any] = {}
        for keyword, value in given.items():
            if keyword not in _KINDS and keyword not in _HOLDS_ONE:
                continue
            if fault := _keyword_fault(keyword, value):
                self._fault(f"{path}/{keyword} must be {fault}")
                if keyword == "type" and (meant := _meant_types(value)):
                    node[keyword] = meant
            elif keyword in ("type", "required"):
                node[keyword] = list(dict.fromkeys(as_list(value)))
            elif keyword not in _COUNTS:
                node[keyword] = value
            elif value < LARGEST_COUNT or keyword.startswith("min"):
                node[keyword] = min(int(value), LARGEST_COUNT)
        return node

    def _follow_reference(self, node: dict[str, Any]) -> None:
        if not (reference := node.pop("$ref", None)):
            return
        if reference not in self._names:
            try:
                self._pending.append((reference, resolve(reference, self._root)))
            except SchemaError as error:
                self._fault(str(error))
                return
            self._names[reference] = str(len(self._names))
            limits.check(len(self._names), limits.DEFINITIONS, "different `$ref`s")
        node["$ref"] = f"#/$defs/{self._names[reference]}"

    def _keep_enforceable(self, node: dict[str, Any]) -> None:
        if not self._strict:
            # The standard makes `format` a hint, and enforcing it alters values.
            node.pop("format", None)
        if "pattern" in node and not self._affords(node["pattern"]):
            self._relax("pattern")
            node.setdefault("type", ["string"])
            del node["pattern"]
        if not all(map(self._affords, node.get("patternProperties", ()))):
            self._relax("patternProperties")
            others = [*node.pop("patternProperties").values(), node.get("additionalProperties", {})]
            node["additionalProperties"] = {"anyOf": others}

    def _affords(self, pattern: str) -> bool:
        """The engine compiles a schema's patterns between two steps, while every stream waits."""
        checkpoint()
        cost = pattern_cost(pattern) if self._pattern_cost < limits.PATTERN_COST else None
        self._pattern_cost += cost or 0
        return cost is not None

    def _drop_contradictions(self, node: dict[str, Any], path: str) -> None:
        """If these stayed, the model could not write the value at all."""
        for low, high in _RANGES:
            if low in node and high in node and node[low] > node[high]:
                self._fault(f"{path}/{low} is more than its {high}")
                del node[low], node[high]
        if "enum" in node:
            others = {k: node[k] for k in node.keys() & {"type", "pattern", *_COUNTS, *_BOUNDS}}
            if not any(map(validator(others).is_valid, node["enum"])):
                self._fault(f"{path}/enum has no value that fits the rest of its schema")
                del node["enum"]


def _modernised(raw: dict[str, Any]) -> dict[str, Any]:
    """Translates older drafts. A keyword whose value is null counts as absent, but for `const`."""
    given = {keyword: value for keyword, value in raw.items() if value is not None}
    if "const" in raw:
        others = given.get("enum")
        allowed = not isinstance(others, list) or raw["const"] in others
        given["enum"] = [raw["const"]] if allowed else []
    if isinstance(given.get("items"), list):
        heads, given["items"] = given["items"], given.get("additionalItems", True)
        if heads:
            given["prefixItems"] = heads
    for bound, flag in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(given.get(flag), bool) and given.pop(flag) and bound in given:
            given[flag] = given.pop(bound)
    if isinstance(given.get("pattern"), str):
        # ECMAScript's class of every character is one that no other dialect has.
        given["pattern"] = _ANY_CHARACTER.sub(
            lambda found: r"[\s\S]" if found[0] == "[^]" else found[0], given["pattern"]
        )
    if given.get("prefixItems") == []:
        del given["prefixItems"]
    return given


def _keyword_fault(keyword: str, value: Any) -> str | None:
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
    if keyword in ("pattern", "format") and len(value) > limits.PATTERN_LENGTH:
        return f"at most {limits.PATTERN_LENGTH} characters long"
    if keyword == "pattern" and not _is_regex(value):
        return "a regular expression"
    if keyword == "multipleOf" and value <= 0:
        return "more than zero"
    needs_items = keyword.endswith("Of") or keyword == "type"
    return "a non-empty array" if needs_items and not value else None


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


def _meant_types(value: Any) -> list[str]:
    """Reads `str`, `STRING` and the like. Empty if any of the names is unknown."""
    names = [_TYPE_NAMES.get(str(name).lower(), "") for name in as_list(value)]
    return list(dict.fromkeys(names)) if all(names) else []


def _implied_types(node: dict[str, Any]) -> list[str]:
    if node.get("enum"):
        return sorted(set(map(type_of, node["enum"])))
    return [kind for keyword, kind in _IMPLIED_TYPES.items() if node.get(keyword)]


def _map_children(
    node: dict[str, Any], path: str, change: Callable[[Any, str], Schema]
) -> dict[str, Any]:
    mapped = dict(node)
    for keyword, value in node.items():
        at = f"{path}/{keyword}"
        if keyword in _HOLDS_MAP:
            mapped[keyword] = {key: change(child, f"{at}/{key}") for key, child in value.items()}
        elif keyword in _HOLDS_LIST:
            mapped[keyword] = [change(child, f"{at}/{index}") for index, child in enumerate(value)]
        elif keyword in _HOLDS_ONE:
            mapped[keyword] = change(value, at)
    return mapped
