"""Asks a JSON Schema library whether a value fits a schema in normal form."""

import json
from contextlib import suppress
from functools import lru_cache

from jsonschema_rs import Draft202012Validator, RegexOptions, ValidationError

from parsers.schemas import Schema

PATTERN_UNIT = 100_000  # bytes of compiled pattern, which take about a millisecond to build
PATTERN_COSTS = (1, 10, 100)


def validator(schema: Schema, root: Schema = True) -> Draft202012Validator:
    """`schema` may be a part of `root`. Patterns match in linear time, and nothing is fetched."""
    text = json.dumps({"allOf": [schema]})
    if '"$ref"' in text and isinstance(root, dict) and "$defs" in root:
        text = json.dumps({"allOf": [schema], "$defs": root["$defs"]})
    return _compiled(text)


@lru_cache(maxsize=16)  # The choices of one request finish their calls together.
def _compiled(text: str) -> Draft202012Validator:
    options = RegexOptions(size_limit=PATTERN_UNIT * PATTERN_COSTS[-1])
    return Draft202012Validator(
        json.loads(text), validate_formats=True, pattern_options=options, offline=True
    )


@lru_cache(maxsize=4096)
def pattern_cost(pattern: str) -> int | None:
    """None for look-around and back-references, which cannot be matched in linear time."""
    for cost in PATTERN_COSTS:
        options = RegexOptions(size_limit=PATTERN_UNIT * cost)
        with suppress(ValidationError):
            Draft202012Validator({"pattern": pattern}, pattern_options=options, offline=True)
            return cost
    return None
