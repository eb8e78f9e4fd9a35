"""Anthropic's /v1/messages."""

import json
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from parsers.schemas import Tool
from scheduler.messages import Request
from server import limits
from server.conversation import Answer, Conversation, Message, PastCall, ToolChoice, as_json
from server.dialects.blocks import Block, BlockWriter
from server.dialects.parts import Effort, JsonSchema, Part, Parts, as_parts, text_of
from server.dialects.writer import Json
from server.errors import ApiError, unsupported
from server.options import Count, Options, Stops, Wire
from server.preparation import Asked
from server.prompt.call_ids import CallIds

# Claude Code opens its system prompt with this. It differs each time, and is not for the model.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")
_NOT_TEXT = ("tool_use", "tool_result")


class ContentBlock(Part):
    id: str = ""
    name: str = ""
    input: Any = {}
    tool_use_id: str = ""
    content: Parts = []


class Turn(Wire):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        list[ContentBlock],
        BeforeValidator(as_parts, json_schema_input_type=list[ContentBlock] | str),
    ] = []

    def messages(self, field: str) -> Iterator[Message]:
        blocks = self.content
        results = [(i, block) for i, block in enumerate(blocks) if block.type == "tool_result"]
        for index, block in results:
            text = text_of(block.content, f"{field}[{index}].content")
            yield Message("tool", text, call_id=block.tool_use_id)
        text = text_of([block for block in blocks if block.type not in _NOT_TEXT], field)
        if self.role == "assistant":
            calls = (
                PastCall(b.id, b.name, as_json(b.input)) for b in blocks if b.type == "tool_use"
            )
            yield Message(
                "assistant", text, "".join(block.thought for block in blocks), tuple(calls)
            )
        elif text or not results:
            yield Message(self.role, text)


class AnthropicTool(Wire):
    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: dict[str, Any] = {"type": "object", "properties": {}}
    strict: bool = False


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


class MessagesRequest(Options):
    messages: list[Turn] = Field(min_length=1, max_length=limits.MESSAGES)
    system: Parts = []
    max_tokens: Count | None = None
    stop_sequences: Stops = []
    tools: list[AnthropicTool] = Field([], max_length=limits.TOOLS)
    tool_choice: Choice = Choice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: JsonSchema | None = None
    thread: Any = Field(
        None, description="Refused, in the way that makes the SDK resend the history."
    )
    mcp_servers: list[Any] = []

    @property
    def ignored_tools(self) -> list[str]:
        return [tool.type for tool in self.tools if tool.type != "custom"]

    def conversation(self) -> Conversation:
        if self.thread is not None:
            message = "`thread` is not supported by this server. Send the whole history."
            raise ApiError(message, "thread", code="thread_unsupported_request")
        if self.mcp_servers:
            raise unsupported("mcp_servers", "connecting to MCP servers")
        system = _BILLING_LINE.sub("", text_of(self.system, "system"))
        messages = [Message("system", system)] * bool(system)
        for index, turn in enumerate(self.messages):
            messages += turn.messages(f"messages[{index}].content")
        choices = {
            "auto": ToolChoice(),
            "none": ToolChoice("none"),
            "any": ToolChoice("required"),
            "tool": ToolChoice("required", (self.tool_choice.name,), single=True),
        }
        format, last = self.output_config.format or self.output_format, messages[-1]
        return Conversation(
            messages,
            [
                Tool(t.name, t.input_schema, t.description, t.strict)
                for t in self.tools
                if t.type == "custom"
            ],
            choices[self.tool_choice.type],
            not self.tool_choice.disable_parallel_tool_use,
            Answer(format.shape or {"type": "object"}, format.strict) if format else None,
            self.output_config.effort,
            thinking=self.thinking.type != "disabled" if self.thinking else None,
            continued=last.role == "assistant" and bool(last.content) and not last.calls,
        )

    def asked(self, owner: str) -> Asked:
        budget = self.thinking.budget_tokens if self.thinking else None
        budget = budget if self.thinking_budget is None else self.thinking_budget
        options = self.model_copy(
            update={"stop": self.stop_sequences or self.stop, "thinking_budget": budget}
        )
        return Asked(options, owner, self.max_tokens)


class MessagesWriter(BlockWriter):
    id_prefix = "msg_"

    def __init__(self, model: str, requests: list[Request], ids: CallIds, ignored_tools: list[str]):
        super().__init__(model, requests, ids)
        self._ignored = {"ignored_tools": ignored_tools} if ignored_tools else {}

    def opening(self) -> Iterator[Json]:
        usage = {"input_tokens": len(self.choice.request.prompt), "output_tokens": 0}
        ending = {"stop_reason": None, "stop_sequence": None, "usage": usage}
        yield {"type": "message_start", "message": self._head() | {"content": []} | ending}

    def opened(self, block: Block) -> Iterator[Json]:
        yield {
            "type": "content_block_start",
            "index": block.index,
            "content_block": _content(block),
        }

    def grown(self, block: Block, text: str) -> Iterator[Json]:
        kind, field = {
            "reasoning": ("thinking_delta", "thinking"),
            "text": ("text_delta", "text"),
            "call": ("input_json_delta", "partial_json"),
        }[block.kind]
        yield {
            "type": "content_block_delta",
            "index": block.index,
            "delta": {"type": kind, field: text},
        }

    def closed(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": block.id}
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}
        yield {"type": "content_block_stop", "index": block.index}

    def keep_alive(self) -> Json:
        return {"type": "ping"}

    def closing(self) -> Iterator[Json]:
        yield {
            "type": "message_delta",
            "delta": self._stop(),
            "usage": self._usage(),
        } | self._notes()
        yield {"type": "message_stop"}

    def failure(self, error: ApiError) -> Json:
        return error.for_anthropic()

    def whole(self) -> Json:
        content = [_content(block) for block in self.blocks if block.whole]
        return (
            self._head()
            | {"content": content, "usage": self._usage()}
            | self._stop()
            | self._notes()
        )

    def _head(self) -> Json:
        return {"id": self.id, "type": "message", "role": "assistant", "model": self.model}

    def _notes(self) -> Json:
        return self.choice.notes() | self._ignored

    def _stop(self) -> Json:
        finish = self.choice.ending
        ended = "end_turn" if finish.stop is None else "stop_sequence"
        reason = {"length": "max_tokens", "tool_calls": "tool_use"}.get(finish.reason, ended)
        return {"stop_reason": reason, "stop_sequence": finish.stop}

    def _usage(self) -> Json:
        finish = self.choice.ending
        return {
            "input_tokens": len(self.choice.request.prompt) - finish.cached_tokens,
            "cache_read_input_tokens": finish.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": finish.completion_tokens,
        }


def _content(block: Block) -> Json:
    if block.kind == "call":
        arguments = json.loads(block.text) if block.whole else {}
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
    if block.kind == "reasoning":
        return {
            "type": "thinking",
            "thinking": block.text,
            "signature": block.id if block.parts else "",
        }
    return {"type": "text", "text": block.text}
