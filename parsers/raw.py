"""Gives a type to a value that a model wrote with no quotes, going by its schema."""

from collections.abc import Callable

from parsers.literals import escape, json_type, to_json
from parsers.scanner import Reading, Scanner, Sink
from parsers.schemas.parameters import ValueSchema

_STARTS = {
    "null": ("null", "None"),
    "boolean": ("true", "True", "false", "False"),
    "integer": tuple("-0123456789"),
    "number": tuple("-0123456789"),
    "array": ("[",),
    "object": ("{",),
}


def read_raw(
    scanner: Scanner, schema: ValueSchema, read: Callable[[Sink], Reading[None]], sink: Sink
) -> Reading[None]:
    """`read` gives the value's text. It streams if it must be a string, and is otherwise held."""
    starts = (start for kind in schema.types - {"string"} for start in _STARTS[kind])
    if "string" not in schema.types or (yield from scanner.sees_any(starts)):
        parts: list[str] = []
        yield from read(parts.append)
        sink(_convert("".join(parts), schema))
    else:
        sink('"')
        yield from read(lambda text: sink(escape(text)))
        sink('"')


def _convert(text: str, schema: ValueSchema) -> str:
    """Text that may be a string stays one, unless it fits the schema as another type."""
    if literal := to_json(text):
        if "string" not in schema.types:
            if not text.lstrip().startswith("'"):
                return literal
        elif json_type(literal) != "string" and schema.fits(literal):
            return literal
    return f'"{escape(text)}"'
