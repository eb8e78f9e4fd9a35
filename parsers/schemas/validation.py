"""Asks a JSON Schema library whether a value fits a schema in normal form."""

from functools import lru_cache

from jsonschema_rs import Draft202012Validator, RegexOptions, ValidationError

from parsers.schemas import Schema


def validator(schema: Schema, root: Schema = True) -> Draft202012Validator:
    """`schema` may be a part of `root`. Patterns match in linear time, and nothing is fetched."""
    whole = {"allOf": [schema]}
    if isinstance(root, dict) and "$defs" in root:
        whole["$defs"] = root["$defs"]
    return Draft202012Validator(
        whole, validate_formats=True, pattern_options=RegexOptions(), offline=True
    )


@lru_cache(maxsize=1024)
def can_match(pattern: str) -> bool:
    """False for look-around and back-references, which cannot be matched in linear time."""
    try:
        validator({"pattern": pattern})
    except ValidationError:
        return False
    return True
