"""The body of Anthropic's /v1/messages."""

import re
from collections.abc import Iterator
from itertools import takewhile
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from parsers.schemas import ANY_OBJECT, Answer, Tool
from server import limits
from server.conversation import NO_PARAMETERS, Conversation, Message, PastCall, ToolChoice, as_json
from server.dialects.constraints import Constrained, JsonSchema
from server.dialects.content import (
    Part,
    Parts,
    as_parts,
    describe_tool_change,
    read_parts,
    result_parts,
)
from server.dialects.parts import Effort
from server.errors import ApiError, unsupported
from server.options import ListOf, Stops, TokenLimitOrZero, Wire
from server.preparation import Asked

# Claude Code opens its system prompt with this. It differs each time, and is not for the model.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")
_TOOL_CHANGES = ("tool_addition", "tool_removal")
_FAILED = "[tool error] "  # No template has a place of its own for `is_error`.


class AnthropicTool(Wire):
    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: Any = None
    strict: bool = False
    defer_loading: bool = False

    def tool(self) -> Tool:
        return Tool(self.name, self.input_schema or NO_PARAMETERS, self.description, self.strict)


class ChangedTool(Wire):
    name: str = ""
    definition: AnthropicTool | None = None


class ToolChange(NamedTuple):
    name: str
    available: bool = True
    definition: AnthropicTool | None = None


class ContentBlock(Part):
    id: str = ""
    name: str = ""
    input: Any = {}
    tool_use_id: str = ""
    is_error: bool = False
    tool: ChangedTool = ChangedTool()
    tool_changes: ListOf["ContentBlock"] = []

    def changes(self) -> Iterator[ToolChange]:
        if self.type in _TOOL_CHANGES:
            name = (self.tool.definition or self.tool).name
            yield ToolChange(name, self.type == "tool_addition", self.tool.definition)
        for part in result_parts(self.content) if self.type == "tool_result" else [self]:
            if part.type == "tool_reference":
                yield ToolChange(str(part.tool_name))
        for block in self.tool_changes:
            yield from block.changes()


class Turn(Wire):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        ListOf[ContentBlock],
        BeforeValidator(as_parts, json_schema_input_type=list[ContentBlock] | str),
    ] = []

    def messages(self, field: str) -> Iterator[Message]:
        blocks = self.content
        results = [(i, block) for i, block in enumerate(blocks) if block.type == "tool_result"]
        for index, block in results:
            text, omitted = read_parts(result_parts(block.content), f"{field}[{index}].content")
            text = _FAILED + text if block.is_error else text
            yield Message("tool", text, call_id=block.tool_use_id, omitted=omitted)
        text, omitted = read_parts(blocks, field, ("tool_use", "tool_result", *_TOOL_CHANGES))
        changes = (c for block in blocks if block.type in _TOOL_CHANGES for c in block.changes())
        notices = [describe_tool_change(c.name, available=c.available) for c in changes if c.name]
        text = "\n".join(filter(None, [text, *notices]))
        if self.role == "assistant":
            calls = (
                PastCall(b.id, b.name, as_json(b.input)) for b in blocks if b.type == "tool_use"
            )
            thought = "".join(block.thought for block in blocks)
            yield Message("assistant", text, thought, tuple(calls), omitted=omitted)
        elif text or not results:
            yield Message(self.role, text, omitted=omitted)


class Choice(Wire):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Wire):
    type: str
    budget_tokens: int | None = Field(None, ge=0)


class OutputConfig(Wire):
    format: JsonSchema | None = None
    effort: Effort | None = None


class MessagesRequest(Constrained):
    messages: ListOf[Turn] = Field(min_length=1, max_length=limits.MESSAGES)
    system: Parts = []
    max_tokens: TokenLimitOrZero = Field(None, description="0 only fills the prefix cache.")
    stop_sequences: Stops = []
    tools: ListOf[AnthropicTool] = Field([], max_length=limits.TOOLS)
    tool_choice: Choice = Choice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: JsonSchema | None = None
    thread: Any = Field(
        None, description="Refused, in the way that makes the SDK resend the history."
    )
    mcp_servers: ListOf[Any] = []

    @property
    def ignored_tools(self) -> list[str]:
        return [tool.type for tool in self.tools if tool.type != "custom"]

    def conversation(self) -> Conversation:
        if self.thread is not None:
            message = "`thread` is not supported by this server. Send the whole history."
            raise ApiError(message, "thread", code="thread_unsupported_request")
        if self.mcp_servers:
            raise unsupported("mcp_servers", "connecting to MCP servers")
        system, omitted = read_parts(self.system, "system")
        system = _BILLING_LINE.sub("", system)
        messages = [Message("system", system, omitted=omitted)] if system else []
        for index, turn in enumerate(self.messages):
            messages += turn.messages(f"messages[{index}].content")
        messages = _system_first(messages)
        choices = {
            "auto": ToolChoice(),
            "none": ToolChoice("none"),
            "any": ToolChoice("required"),
            "tool": ToolChoice("required", (self.tool_choice.name,), single=True),
        }
        format, last = self.output_config.format or self.output_format, messages[-1]
        answer = None
        if format:
            answer = Answer(format.shape or ANY_OBJECT, format.strict, field="output_config")
        tools, deferred = self._tools()
        thinking = self.thinking.type != "disabled" if self.thinking else bool(self.thinking_budget)
        return Conversation(
            messages,
            tools,
            choices[self.tool_choice.type],
            not self.tool_choice.disable_parallel_tool_use,
            self.answer(answer),
            self.output_config.effort,
            thinking=thinking,
            continued=last.role == "assistant" and bool(last.content) and not last.calls,
            deferred=deferred,
        )

    def _tools(self) -> tuple[list[Tool], frozenset[str]]:
        """The tools as the history leaves them, and the names of those that are still deferred."""
        own = [tool for tool in self.tools if tool.type == "custom"]
        known = {tool.name: tool for tool in own}
        if len(known) < len(own):  # The conversation's own check names the one that is repeated.
            return [tool.tool() for tool in own], frozenset()
        # A hosted search is not run here, so nothing would ever load the tools that wait for it.
        defers = not any(kind.startswith("tool_search") for kind in self.ignored_tools)
        deferred = {tool.name for tool in own if tool.defer_loading and defers}
        deferred.discard(self.tool_choice.name)
        removed = set()
        blocks = (block for turn in self.messages for block in turn.content)
        for name, available, definition in (c for block in blocks for c in block.changes()):
            if definition and definition.type == "custom":
                known[name] = definition
            if available:
                deferred.discard(name)
                removed.discard(name)
            else:
                removed.add(name)
        tools = [tool.tool() for name, tool in known.items() if name not in removed]
        return tools, frozenset(deferred if len(deferred) < len(known) else ())

    def asked(self, owner: str) -> Asked:
        budget = self.thinking.budget_tokens if self.thinking else None
        budget = budget if self.thinking_budget is None else self.thinking_budget
        options = self.model_copy(
            update={"stop": self.stop_sequences or self.stop, "thinking_budget": budget}
        )
        return Asked(options, owner, self.max_tokens)


def _system_first(messages: list[Message]) -> list[Message]:
    """Claude Code sends pages of context as a system message after the user's first words, and a
    small model then answers the context. So before the first reply, system messages go first.
    """
    opening = list(takewhile(lambda message: message.role in ("system", "user"), messages))
    return sorted(opening, key=lambda message: message.role != "system") + messages[len(opening) :]
