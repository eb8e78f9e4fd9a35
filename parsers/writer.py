"""Writes calls as a model would, for templates that cannot."""

import json
from collections.abc import Sequence
from typing import Any

from parsers.events import Call
from parsers.patterns import write_pattern
from parsers.schemas import type_of
from parsers.shapes import (
    JSON,
    Body,
    Elements,
    Envelope,
    Format,
    Frame,
    Keywords,
    Literals,
    Notation,
    Slot,
    Tags,
)


def write_calls(format: Format, calls: Sequence[Call]) -> str:
    frame, messages = format.frames[0], format.messages
    bodies = [_body(frame.bodies[0], call, number) for number, call in enumerate(calls)]
    if messages:
        header = messages.routing.call_headers[0] if messages.routing else "{name}"
        heads = (write_pattern(header, {Slot.NAME: call.name}) for call in calls)
        if frame.separator is not None and not messages.routing:
            return _frame(frame, write_pattern(frame.separator, {}).join(bodies))
        frames = (_frame(frame, body).removesuffix(messages.ends[0]) for body in bodies)
        return messages.between.join(map(str.__add__, heads, frames))
    if frame.listed:
        return _frame(frame, f"[{', '.join(bodies)}]")
    if frame.separator is not None:
        return _frame(frame, write_pattern(frame.separator, {}).join(bodies))
    return frame.padding.join(_frame(frame, body) for body in bodies)


def write_preamble(format: Format, text: str) -> str:
    """Words that come before a turn's calls."""
    if not (messages := format.messages):
        return text
    heading = (messages.routing and messages.routing.aside) or format.wrapping.before_answer
    return write_pattern(heading, {}) + text + messages.between


def _frame(frame: Frame, inside: str) -> str:
    return f"{frame.opener}{frame.padding}{inside}{frame.padding}{frame.closer}"


def _body(body: Body, call: Call, number: int) -> str:
    if isinstance(body, Envelope):
        name, arguments = (
            _value(call.name, body.literals),
            _arguments(call.arguments, body.literals),
        )
        if not body.name_keys:
            return f"{{{name}: {arguments}}}"
        keys = [_value(keys[0], body.literals) for keys in (body.name_keys, body.argument_keys)]
        return f"{{{keys[0]}: {name}, {keys[1]}: {arguments}}}"
    slots = {Slot.NAME: call.name, Slot.NUMBER: str(number), Slot.ID: f"call{number:05}"}
    head = write_pattern(body.head, slots)
    return (
        head + _arguments(call.arguments, body.arguments) + write_pattern(body.end + body.tail, {})
    )


def _arguments(text: str, notation: Notation) -> str:
    if notation == JSON:
        return text  # as the model wrote it, so that the turn is found in the prefix cache
    arguments = json.loads(text)
    if isinstance(notation, Literals):
        return _value(arguments, notation)
    if isinstance(notation, Keywords):
        return f"({', '.join(f'{key}={_keyword(value)}' for key, value in arguments.items())})"
    if isinstance(notation, Elements):
        return _elements(arguments, notation)
    return "".join(_tag(notation, key, value) for key, value in arguments.items())


def _keyword(value: Any) -> str:
    return _value(value, JSON) if isinstance(value, str) else repr(value)


def _tag(tags: Tags, key: str, value: Any) -> str:
    kind = type_of(value).replace("integer", "number")
    if tags.escaped_keys:
        key = key.replace("&", "&amp;").replace('"', "&quot;")
    flag = tags.flags[kind != "string"] if tags.flags else kind
    head = write_pattern(tags.head, {Slot.KEY: key, Slot.TYPE: flag})
    text = value if isinstance(value, str) else _value(value, JSON)
    if tags.quotes and isinstance(value, str) and {*"<&\n"} & {*value}:
        text = value.join(tags.quotes)
    return f"{head}{tags.padding}{text}{tags.padding}{tags.closer}"


def _elements(value: Any, notation: Elements) -> str:
    if not isinstance(value, dict | list):
        return value if isinstance(value, str) else _value(value, JSON)
    children = value.items() if isinstance(value, dict) else [(notation.item, v) for v in value]
    opener = notation.opener
    return "".join(f"{opener}{k}>{_elements(v, notation)}{opener}/{k}>" for k, v in children)


def _value(value: Any, notation: Literals) -> str:
    if notation.python:
        return repr(value)
    if notation.fence and isinstance(value, str):
        return f"{notation.fence}{value}{notation.fence}"
    if notation.fence and isinstance(value, list):
        return f"[{','.join(_value(item, notation) for item in value)}]"
    if notation.fence and isinstance(value, dict):
        return f"{{{','.join(f'{k}:{_value(item, notation)}' for k, item in value.items())}}}"
    return json.dumps(value, ensure_ascii=False)
