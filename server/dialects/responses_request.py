"""The body of /v1/responses."""

import base64
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from parsers.schemas import Tool
from server import limits
from server.conversation import Conversation, Message, PastCall, Role, ToolChoice, as_json
from server.dialects.parts import (
    CUSTOM_INPUT,
    AnswerFormat,
    Arguments,
    Effort,
    Function,
    Part,
    Parts,
    custom_tool,
    text_of,
)
from server.errors import ApiError, unsupported
from server.options import Count, Options, Wire
from server.preparation import Asked

# Some clients keep only a thought's `encrypted_content`. Ours is the text itself, in base64.
THOUGHT_PREFIX = "reins:"


class Item(Wire):
    type: str = ""
    id: str = ""
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Parts = []
    summary: list[Part] = []
    encrypted_content: str = ""
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: Arguments = "{}"
    input: str = ""
    output: Parts = []

    @property
    def is_reference(self) -> bool:
        return self.type == "item_reference" or not (self.type or self.role)

    def message(self, field: str) -> Message | None:
        match self.type:
            case "message" | "":
                role: Role = "system" if self.role == "developer" else self.role or "user"
                return Message(role, text_of(self.content, f"{field}.content"))
            case "reasoning":
                return Message("assistant", reasoning=self._thought(field))
            case "function_call" | "custom_tool_call":
                custom = self.type == "custom_tool_call"
                arguments = as_json({CUSTOM_INPUT: self.input}) if custom else self.arguments
                call = PastCall(self.call_id, _qualified(self.namespace, self.name), arguments)
                return Message("assistant", calls=(call,))
            case "function_call_output" | "custom_tool_call_output":
                return Message(
                    "tool", text_of(self.output, f"{field}.output"), call_id=self.call_id
                )
            case kind if kind.endswith(("_search_call", "_search_output")):
                return None  # another server's use of a hosted tool
        raise unsupported(field, f"an item of type {self.type!r:.50}")

    def _thought(self, field: str) -> str:
        if self.content or not self.encrypted_content.startswith(THOUGHT_PREFIX):
            return "".join(part.text for part in self.content or self.summary)
        try:
            return base64.b64decode(self.encrypted_content.removeprefix(THOUGHT_PREFIX)).decode()
        except ValueError as error:
            raise ApiError(f"`{field}.encrypted_content` is damaged.", field) from error


def _qualified(namespace: str, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class ResponseTool(Function):
    type: str = "function"
    name: str = ""
    format: dict[str, Any] | None = None
    tools: list["ResponseTool"] = []

    def echo(self) -> dict[str, Any]:
        by_type: dict[str, dict[str, Any]] = {
            "function": {"parameters": self.parameters, "strict": self.strict},
            "custom": {"format": self.format} if self.format else {},
            "namespace": {"tools": [tool.echo() for tool in self.tools if tool.is_ours]},
        }
        fields = by_type[self.type]
        return {"type": self.type, "name": self.name, "description": self.description, **fields}

    @property
    def is_ours(self) -> bool:
        return self.type in ("function", "custom", "namespace")


class Declared(NamedTuple):
    tool: Tool
    name: str  # without its namespace
    namespace: str
    custom: bool


class NamedChoice(Wire):
    type: str
    name: str = ""
    namespace: str = ""
    mode: Literal["auto", "required"] = "auto"
    tools: list["NamedChoice"] = []


class Text(Wire):
    format: dict[str, Any] = {"type": "text"}


class ReasoningOptions(Wire):
    effort: Effort | None = None


class ResponsesRequest(Options):
    input: Annotated[
        list[Item],
        Field(max_length=limits.MESSAGES),
        BeforeValidator(_as_items, json_schema_input_type=list[Item] | str),
    ] = []
    instructions: str | None = None
    tools: list[ResponseTool] = Field([], max_length=limits.TOOLS)
    tool_choice: Literal["auto", "none", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: ReasoningOptions = ReasoningOptions()
    max_output_tokens: Count | None = None
    previous_response_id: str | None = None
    store: bool = True
    include: list[str] = []
    top_logprobs: int = Field(0, ge=0, le=limits.TOP_LOGPROBS)
    metadata: dict[str, str] = {}
    background: bool = False
    thread: Any = Field(None, alias="conversation")
    prompt: Any = None

    @cached_property
    def declared(self) -> dict[str, Declared]:
        return {entry.tool.name: entry for entry in _declared(self.tools, "")}

    def conversation(self, history: list[Message]) -> Conversation:
        """`history` holds the earlier responses' messages and then this request's."""
        for field, given, what in (
            ("background", self.background, "running in the background"),
            ("conversation", self.thread, "a stored conversation (use `previous_response_id`)"),
            ("prompt", self.prompt, "a stored prompt"),
        ):
            if given:
                raise unsupported(field, what)
        if not history:
            raise ApiError("`input` is empty.", "input")
        return Conversation(
            [Message("system", self.instructions or "")] * bool(self.instructions) + history,
            [entry.tool for entry in _declared(self.tools, "")],
            self._choice(),
            self.parallel_tool_calls,
            AnswerFormat.model_validate(self.text.format).answer("text.format"),
            self.reasoning.effort,
        )

    def asked(self, owner: str) -> Asked:
        scored = self.top_logprobs or "message.output_text.logprobs" in self.include
        return Asked(
            self, owner, self.max_output_tokens, logprobs=self.top_logprobs if scored else None
        )

    def _choice(self) -> ToolChoice:
        choice = self.tool_choice
        if isinstance(choice, str):
            return ToolChoice(choice)
        if choice.type == "allowed_tools":
            return ToolChoice(
                choice.mode, tuple(_qualified(t.namespace, t.name) for t in choice.tools if t.name)
            )
        if choice.type not in ("function", "custom"):
            raise unsupported("tool_choice", f"the hosted tool {choice.type!r:.50}")
        return ToolChoice("required", (_qualified(choice.namespace, choice.name),), single=True)


def _declared(tools: list[ResponseTool], namespace: str) -> Iterator[Declared]:
    for entry in tools:
        if entry.type == "namespace":
            yield from _declared(entry.tools, entry.name)
        elif entry.is_ours:
            custom = entry.type == "custom"
            tool = (
                custom_tool(entry.name, entry.description, entry.format or {})
                if custom
                else entry.tool()
            )
            yield Declared(
                replace(tool, name=_qualified(namespace, entry.name)), entry.name, namespace, custom
            )


def as_messages(items: list[Item]) -> list[Message]:
    """A thought, its text and its calls are separate items here, but one turn to a template."""
    runs: list[list[Message]] = []
    for index, item in enumerate(items):
        if message := item.message(f"input[{index}]"):
            last = runs[-1][-1] if runs else None
            if (
                last
                and last.role == message.role == "assistant"
                and not (last.content and message.content)
            ):
                runs[-1].append(message)
            else:
                runs.append([message])
    return [
        replace(
            run[0],
            content="".join(part.content for part in run),
            reasoning="".join(part.reasoning for part in run),
            calls=tuple(call for part in run for call in part.calls),
        )
        for run in runs
    ]
