"""The reply of Anthropic's /v1/messages."""

from collections.abc import Iterator

from server.dialects.blocks import Block, BlockWriter
from server.dialects.writer import Json
from server.errors import ApiError
from server.preparation import Prepared
from server.replies import RawJson


class MessagesWriter(BlockWriter):
    id_prefix = "msg_"

    def __init__(self, model: str, prepared: Prepared, ignored_tools: list[str]) -> None:
        super().__init__(model, prepared)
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
        return self.notes() | self._ignored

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
        arguments: RawJson | Json = RawJson(block.text) if block.whole else {}
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
    if block.kind == "reasoning":
        return {
            "type": "thinking",
            "thinking": block.text,
            "signature": block.id if block.parts else "",
        }
    return {"type": "text", "text": block.text}
