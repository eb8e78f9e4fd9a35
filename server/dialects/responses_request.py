"""The body of /v1/responses."""

import base64
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from parsers.schemas import Tool
from server import limits
from server.conversation import Conversation, Message, Omission, PastCall, Role, ToolChoice
from server.dialects.constraints import AnswerFormat, Constrained
from server.dialects.content import Part, Parts, placeholder, read_parts, result_parts
from server.dialects.parts import AsText, Effort, Function, custom_arguments, custom_tool
from server.errors import ApiError, unsupported
from server.options import ListOf, TokenLimit, Wire
from server.preparation import Asked

# Some clients keep only a thought's `encrypted_content`. Ours is the text itself, in base64.
THOUGHT_PREFIX = "reins:"
_ADD_TOOLS = ("additional_tools", "tool_search_output")  # types of item
_Label = Annotated[str, Field(max_length=limits.METADATA)]


class Item(Wire):
    type: str = ""
    id: str = ""
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Parts = []
    summary: ListOf[Part] = []
    encrypted_content: str = ""
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: AsText = "{}"
    input: Any = ""
    output: Any = None
    author: Any = ""
    tools: ListOf["ResponseTool"] = []

    @property
    def is_reference(self) -> bool:
        return self.type == "item_reference" or not (self.type or self.role)

    def message(self, field: str) -> Message | None:
        match self.type:
            case "message" | "":
                role: Role = "system" if self.role == "developer" else self.role or "user"
                text, omitted = read_parts(self.content, f"{field}.content")
                return Message(role, text, omitted=omitted)
            case "agent_message":
                text, omitted = read_parts(self.content, f"{field}.content")
                heading = f"Message from {self.author}:\n" if self.author else ""
                omitted = tuple(omission._replace(refusable=False) for omission in omitted)
                return Message("user", heading + text, omitted=omitted)
            case "reasoning":
                return self._thought(field)
            case "function_call" | "custom_tool_call":
                custom = self.type == "custom_tool_call"
                arguments = custom_arguments(self.input) if custom else self.arguments
                call = PastCall(self.call_id, _qualified(self.namespace, self.name), arguments)
                return Message("assistant", calls=(call,))
            case "function_call_output" | "custom_tool_call_output":
                text, omitted = read_parts(result_parts(self.output), f"{field}.output")
                return Message("tool", text, call_id=self.call_id, omitted=omitted)
            case kind if kind.endswith(("_search_call", "_search_output")) or kind in _ADD_TOOLS:
                return None  # It is another server's use of a hosted tool, or it only adds tools.
        text, omitted = placeholder(field, self.type, "an item")
        role = "tool" if self.type.endswith("_output") else "assistant"
        return Message(role, text, call_id=self.call_id, omitted=omitted)

    def _thought(self, field: str) -> Message:
        if self.content or not self.encrypted_content.startswith(THOUGHT_PREFIX):
            return Message(
                "assistant", reasoning="".join(p.text for p in self.content or self.summary)
            )
        try:
            thought = base64.b64decode(self.encrypted_content.removeprefix(THOUGHT_PREFIX)).decode()
        except ValueError:
            omission = Omission(f"{field}.encrypted_content", "a thought that is damaged")
            return Message("assistant", omitted=(omission,))
        return Message("assistant", reasoning=thought)


def _qualified(namespace: str, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class ResponseTool(Function):
    type: str = "function"
    name: str = ""
    format: dict[str, Any] | None = None
    tools: ListOf["ResponseTool"] = []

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
    tools: ListOf["NamedChoice"] = []


class Text(Wire):
    format: dict[str, Any] = {"type": "text"}


class ReasoningOptions(Wire):
    effort: Effort | None = None


class ResponsesRequest(Constrained):
    input: Annotated[
        ListOf[Item],
        Field(max_length=limits.MESSAGES),
        BeforeValidator(_as_items, json_schema_input_type=list[Item] | str),
    ] = []
    instructions: str | None = None
    tools: ListOf[ResponseTool] = Field([], max_length=limits.TOOLS)
    tool_choice: Literal["auto", "none", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: ReasoningOptions = ReasoningOptions()
    max_output_tokens: TokenLimit = None
    previous_response_id: str | None = None
    truncation: Literal["auto", "disabled"] = Field(
        "disabled", description="With `auto`, the oldest rounds are dropped to fit the context."
    )
    store: bool = True
    include: ListOf[str] = []
    top_logprobs: int = Field(0, ge=0, le=limits.TOP_LOGPROBS)
    metadata: dict[_Label, _Label] = Field({}, max_length=limits.METADATA, fail_fast=True)
    background: bool = False
    thread: Any = Field(None, alias="conversation")
    prompt: Any = None

    @cached_property
    def declared(self) -> dict[str, Declared]:
        added = [tool for item in self.input if item.type in _ADD_TOOLS for tool in item.tools]
        return {entry.tool.name: entry for entry in _declared([*self.tools, *added], "")}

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
        # A name that `tools` repeats is kept, so that the conversation's own check refuses it.
        tools = [entry.tool for entry in _declared(self.tools, "")]
        tools += [entry.tool for entry in self.declared.values()][len({t.name for t in tools}) :]
        return Conversation(
            [Message("system", self.instructions or "")] * bool(self.instructions) + history,
            tools,
            self._choice(),
            self.parallel_tool_calls,
            self.answer(AnswerFormat.model_validate(self.text.format).answer("text.format")),
            self.reasoning.effort,
            truncate=self.truncation == "auto",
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
        run[0]._replace(
            content="".join(part.content for part in run),
            reasoning="".join(part.reasoning for part in run),
            calls=tuple(call for part in run for call in part.calls),
            omitted=tuple(omission for part in run for omission in part.omitted),
        )
        for run in runs
    ]
