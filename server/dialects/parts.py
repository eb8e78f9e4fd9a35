"""Pieces of requests that the dialects have in common."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from parsers.schemas import Tool
from server.conversation import ANY_OBJECT, NO_PARAMETERS, Answer, as_json
from server.errors import ApiError, unsupported
from server.options import Wire

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
THOUGHTS = ("thinking", "reasoning", "redacted_thinking")  # types of part
CUSTOM_INPUT = "input"  # the one parameter of the function that stands for a custom tool


class Part(Wire):
    type: str = "text"
    text: str = ""
    refusal: str = ""
    thinking: Any = ""

    @model_validator(mode="after")
    def _has_its_text(self) -> Self:
        """Or a tool's result sent as an object would pass for an empty part."""
        if not {"type", "text"} & self.model_fields_set:
            raise ValueError(
                'content must be a string, or parts like {"type": "text", "text": ...}'
            )
        return self

    @property
    def thought(self) -> str:
        """Mistral's API nests parts in a thought."""
        parts = (part for part in as_parts(self.thinking or self.text) if isinstance(part, dict))
        return "".join(str(part.get("text", "")) for part in parts) if self.type in THOUGHTS else ""


def as_parts(content: Any) -> Any:
    items = content if isinstance(content, list) else [content]
    return [{"type": "text", "text": item} if isinstance(item, str) else item for item in items]


Parts = Annotated[list[Part], BeforeValidator(as_parts, json_schema_input_type=list[Part] | str)]
# Clients that have parsed a call's arguments sometimes send them back that way.
Arguments = Annotated[
    str, BeforeValidator(lambda value: value if isinstance(value, str) else as_json(value))
]


def text_of(parts: list[Any], field: str) -> str:
    for index, part in enumerate(parts):
        if part.type not in ("text", "input_text", "output_text", "refusal", *THOUGHTS):
            raise unsupported(f"{field}[{index}]", f"content of type {part.type!r:.50}")
    return "\n".join(part.text or part.refusal for part in parts if part.type not in THOUGHTS)


class Function(Wire):
    name: str
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False

    def tool(self) -> Tool:
        return Tool(self.name, self.parameters or NO_PARAMETERS, self.description, self.strict)


def custom_tool(name: str, description: str, format: dict[str, Any]) -> Tool:
    """A regex is enforced. A Lark grammar is only shown to the model."""
    grammar = format.get("grammar") if isinstance(format.get("grammar"), dict) else format
    text: dict[str, Any] = {"type": "string", "description": "The tool's input, as plain text."}
    if grammar and (definition := grammar.get("definition")):
        if grammar.get("syntax") == "regex":
            text["pattern"] = f"^(?:{str(definition).removeprefix('^').removesuffix('$')})$"
        else:
            text["description"] += f" It follows this grammar:\n{definition}"
    return Tool(
        name,
        {"type": "object", "properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]},
        description,
    )


class JsonSchema(Wire):
    shape: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool = False


class AnswerFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"

    def answer(self, field: str, spec: JsonSchema | None = None) -> Answer | None:
        spec = spec or self
        if self.type == "text":
            return None
        if spec.shape is not None:
            return Answer(spec.shape, spec.strict)
        if self.type == "json_schema":
            raise ApiError(f"`{field}` is of type json_schema, but has no `schema`.", field)
        return Answer(ANY_OBJECT)
