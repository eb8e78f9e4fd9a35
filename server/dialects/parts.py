"""Pieces of requests that the dialects have in common."""

import json
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from parsers.schemas import Tool
from server.conversation import NO_PARAMETERS, as_json
from server.dialects.constraints import whole_match
from server.options import Wire

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
CUSTOM_INPUT = "input"  # the one parameter of the function that stands for a custom tool
# Some clients send back a call's arguments, an id or a thought as JSON that is not a string.
AsText = Annotated[
    str, BeforeValidator(lambda value: value if isinstance(value, str) else as_json(value))
]


class Function(Wire):
    name: str
    description: str = ""
    parameters: Any = None
    strict: bool = False

    def tool(self) -> Tool:
        return Tool(self.name, self.parameters or NO_PARAMETERS, self.description, self.strict)


def custom_tool(name: str, description: str, format: dict[str, Any]) -> Tool:
    """A regex is enforced. A Lark grammar is only shown to the model."""
    grammar = format.get("grammar") if isinstance(format.get("grammar"), dict) else format
    text: dict[str, Any] = {"type": "string", "description": "The tool's input, as plain text."}
    if grammar and (definition := grammar.get("definition")):
        if grammar.get("syntax") == "regex":
            text["pattern"] = whole_match(str(definition))
        else:
            text["description"] += f" It follows this grammar:\n{definition}"
    return Tool(
        name,
        {"type": "object", "properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]},
        description,
    )


def custom_arguments(text: Any) -> str:
    return as_json({CUSTOM_INPUT: text})


def custom_input(arguments: str) -> str:
    return str(json.loads(arguments)[CUSTOM_INPUT])
