"""Other people's files, which lie beside the checkout and not in it."""

import json
from functools import cache
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

SHARED = Path(__file__).parents[2] / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="there is no ../shared folder")


def template(name):
    return (SHARED / "formats/templates" / name).read_text()


def template_index():
    return json.loads(template("index.json")) if SHARED.is_dir() else {}


def recorded_requests():
    lines = (SHARED / "clients/requests.jsonl").read_text().splitlines() if SHARED.is_dir() else []
    return [json.loads(line) for line in lines]


@cache
def _validator(name):
    document = json.loads((SHARED / "clients/openai-schemas.json").read_text())
    return Draft202012Validator({**document, "$ref": f"#/components/schemas/{name}"})


def validate(value, name):
    _validator(name).validate(value)
