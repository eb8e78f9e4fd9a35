"""Gives a template each tool in a form from which it shows the model every parameter.

Most templates print a schema as it is. The rest walk it themselves, and skip or choke on what
their authors did not foresee. For those, each tool is tried alone, and is made simpler by steps.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from threading import Lock
from typing import Any

from cachetools import LRUCache, cached

from parsers.cancellation import checkpoint
from parsers.schemas import Schema, SchemaError, as_list, resolve
from server.conversation import NO_PARAMETERS, as_json
from server.prompt import wording
from server.prompt.probes import USER_TURN
from server.prompt.splices import MARK, has_marks, mark
from server.prompt.template import Template, Turn

MOST_INLINED = 2000  # parts of one tool; references that nest can multiply them without limit
CACHED_CHARACTERS = 16 << 20
_COMBINATORS = ("anyOf", "oneOf", "allOf")
_NESTED = {"type": "object", "description": "D.", "properties": {"type": {"type": "string"}}}
_AWKWARD_TOOL = {
    "name": "probe",
    "description": "D.",
    "parameters": {
        "type": "object",
        "properties": {
            "description": {"description": "D.", "anyOf": [{"$ref": "#/$defs/A"}, _NESTED]},
            "list": {"type": "array", "description": "D.", "items": _NESTED},
        },
        "$defs": {"A": _NESTED},
    },
}


class ToolForms:
    def __init__(self, template: Template) -> None:
        self._template = template
        forms = LRUCache[str, Turn](CACHED_CHARACTERS, lambda form: 500 + len(as_json(form)))
        self._cached = cached(forms, lock=Lock())(self._fitted)
        self._prints_schemas = self._showing_all(_AWKWARD_TOOL) is _AWKWARD_TOOL
        # With these keywords a template would show a parameter's name, but not its type.
        self._hidden = [] if self._prints_schemas else ['"$ref"']
        self._hidden += [f'"{keyword}"' for keyword in _COMBINATORS if not self._walks(keyword)]

    def definitions(self, functions: list[Turn], *, tried: bool) -> list[Turn]:
        """With `tried`, even a template that prints schemas has each tool tried first."""
        return [as_tool(self._form(function, tried)) for function in functions]

    def _form(self, function: Turn, tried: bool) -> Turn:
        # Some templates that print schemas take one with no properties for an empty one.
        if self._prints_schemas and not tried and function["parameters"].get("properties"):
            return function
        return self._cached(as_json(function))

    def _fitted(self, text: str) -> Turn:
        function = json.loads(text)
        is_plain = not any(keyword in text for keyword in self._hidden)
        if is_plain and (form := self._showing_all(function)):
            return form
        description, parameters = function.get("description", ""), function["parameters"]
        in_words = function | {"description": wording.describe_schema(description, parameters)}
        for unknown_type in ("any", "string"):
            with suppress(SchemaError, RecursionError):
                simple = {"parameters": _Simplifier(parameters, unknown_type).parameters()}
                if form := self._showing_all({"description": ""} | function | simple):
                    return form
                if self._render(in_words | simple):
                    return in_words | simple
        return in_words | {"parameters": NO_PARAMETERS | {"required": []}}

    def _showing_all(self, function: Turn) -> Turn | None:
        """The function, if the template shows all its parameters and their allowed values. Gemma's
        skips one that is named like a keyword, so the names may come back with marks in them.
        """
        marks: list[str] = []
        probe = function | {"parameters": _marked(function["parameters"], marks, values=True)}
        if not (text := self._render(probe)) or not has_marks(text, marks):
            return None
        marked = function | {"parameters": _marked(function["parameters"], [], values=False)}
        if not (text := MARK.sub("", self._render(marked))):
            return None
        return function if len(self._render(function)) == len(text) else marked

    def _walks(self, combinator: str) -> bool:
        schemas = ({combinator: [{"type": kind}]} for kind in ("integer", "string"))
        parameters = (NO_PARAMETERS | {"properties": {"a": schema}} for schema in schemas)
        return len({self._render(_AWKWARD_TOOL | {"parameters": p}) for p in parameters}) > 1

    def _render(self, function: Turn) -> str:
        return self._template.attempt([USER_TURN], [as_tool(function)])


def as_tool(function: Turn) -> Turn:
    return {"type": "function", "function": function}


def _marked(schema: Any, marks: list[str], *, values: bool) -> Any:
    """A copy in which each property's name ends in a mark of its own, which is added to `marks`.
    With `values`, a mark also stands in each `enum` and `const`.
    """
    checkpoint()
    descend = partial(_marked, marks=marks, values=values)
    if isinstance(schema, list):
        return [descend(part) for part in schema]
    if not isinstance(schema, dict):
        return schema
    copy = dict(schema)
    for keyword in schema.keys() & {*_COMBINATORS, "items", "prefixItems", "additionalProperties"}:
        copy[keyword] = descend(schema[keyword])
    for keyword in schema.keys() & {"enum", "const"} if values else ():
        marks.append(mark(len(marks)))
        copy[keyword] = [marks[-1]] if keyword == "enum" else marks[-1]
    for keyword in ("$defs", "definitions"):
        if isinstance(parts := schema.get(keyword), dict):
            copy[keyword] = {name: descend(part) for name, part in parts.items()}
    if isinstance(properties := schema.get("properties"), dict):
        names = {}
        for name in properties:
            marks.append(mark(len(marks)))
            names[name] = name + marks[-1]
        copy["properties"] = {names[name]: descend(properties[name]) for name in properties}
        if isinstance(required := schema.get("required"), list):
            copy["required"] = [names.get(str(name), name) for name in required]
    return copy


class _Simplifier:
    """Writes references out, and gives every part the one type and the description it may lack."""

    def __init__(self, root: Schema, unknown_type: str) -> None:
        self._root = root
        self._unknown_type = unknown_type
        self._parts = 0

    def parameters(self) -> Schema:
        simple = self._simple(self._root, ())
        if not simple["description"]:
            del simple["description"]
        return {"properties": {}, "required": []} | simple | {"type": "object"}

    def _simple(self, raw: Any, within: tuple[str, ...]) -> dict[str, Any]:
        schema: dict[str, Any] = {}
        for part, inside in self._parts_of(raw, within):
            properties = schema.get("properties", {}) | {
                name: self._simple(child, inside)
                for name, child in _map(part, "properties").items()
            }
            required = [*schema.get("required", ()), *_list(part, "required")]
            children = {key: self._child(part[key], inside) for key in part.keys() & _CHILDREN}
            schema = part | children | schema | {"properties": properties, "required": required}
        return self._filled(schema)

    def _child(self, raw: Any, within: tuple[str, ...]) -> Any:
        if isinstance(raw, list):
            return [self._simple(part, within) for part in raw]
        return raw if raw is False else self._simple(raw, within)

    def _parts_of(
        self, raw: Any, within: tuple[str, ...]
    ) -> Iterator[tuple[dict[str, Any], tuple[str, ...]]]:
        """A schema and those that it takes in, each with the references that lead to it."""
        self._parts += 1
        if self._parts > MOST_INLINED:
            raise SchemaError("it is too large to write out")
        part = {k: v for k, v in raw.items() if v is not None} if isinstance(raw, dict) else {}
        merged = _list(part, "allOf")
        for keyword in ("anyOf", "oneOf"):
            others = [option for option in _list(part, keyword) if option != {"type": "null"}]
            if len(others) == 1:
                part["nullable"] = len(part.pop(keyword)) > 1
                merged = [*merged, *others]
        reference = part.get("$ref")
        yield {k: v for k, v in part.items() if k not in _WRITTEN_OUT}, within
        for other in merged:
            yield from self._parts_of(other, within)
        if reference in within:
            yield {"type": "object"}, within
        elif isinstance(reference, str):
            try:
                target = resolve(reference, self._root)
            except SchemaError:
                return
            yield from self._parts_of(target, (*within, reference))

    def _filled(self, schema: dict[str, Any]) -> dict[str, Any]:
        types = [name for name in as_list(schema.get("type", [])) if isinstance(name, str)]
        if len(types) > 1 and "null" in types:
            types, schema["nullable"] = [name for name in types if name != "null"], True
        implied = "object" if schema["properties"] else self._unknown_type
        schema["type"] = types[0] if len(types) == 1 else types or implied
        schema["description"] = str(schema.get("description", ""))
        if isinstance(schema.get("const"), str):
            schema |= {"type": "string", "enum": [schema.pop("const")]}
        if "enum" in schema and not isinstance(schema.get("default", ""), str):
            # gpt-oss's template joins such a default to a string.
            schema["default"] = as_json(schema["default"])
        optional = {"nullable", "required"}
        if schema["type"] != "object":
            optional.add("properties")
        return {key: value for key, value in schema.items() if value or key not in optional}


_CHILDREN = {"items", "prefixItems", "additionalProperties", "anyOf", "oneOf"}
_WRITTEN_OUT = ("$ref", "allOf", "$defs", "definitions")


def _list(schema: dict[str, Any], keyword: str) -> list[Any]:
    return value if isinstance(value := schema.get(keyword), list) else []


def _map(schema: dict[str, Any], keyword: str) -> dict[str, Any]:
    return value if isinstance(value := schema.get(keyword), dict) else {}
