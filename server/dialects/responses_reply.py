"""The reply of /v1/responses."""

import base64
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from scheduler.messages import Sampling
from server.dialects.blocks import Block, BlockWriter
from server.dialects.parts import custom_input
from server.dialects.responses_request import THOUGHT_PREFIX, ResponsesRequest
from server.dialects.writer import Json, logprob_entries
from server.errors import ApiError
from server.preparation import Prepared
from server.replies import RawJson, encode

# For each kind of item: its id's prefix, the name of its events, and the field that they fill.
_ITEMS = {
    "reasoning": ("rs_", "reasoning_text", "text"),
    "message": ("msg_", "output_text", "text"),
    "function_call": ("fc_", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc_", "custom_tool_call_input", "input"),
}


class ResponsesWriter(BlockWriter):
    id_prefix = "resp_"

    def __init__(
        self,
        model: str,
        prepared: Prepared,
        body: ResponsesRequest,
        keep: Callable[[Json], None],
    ) -> None:
        super().__init__(model, prepared)
        self._declared = body.declared
        self._echo = _echo(body, self.choice.request.sampling)
        self._keep = keep
        self._numbers = itertools.count()

    def opening(self) -> Iterator[Json]:
        yield self._event("created", response=self._response("in_progress"))
        yield self.keep_alive()

    def opened(self, block: Block) -> Iterator[Json]:
        yield self._event(
            "output_item.added", output_index=block.index, item=self._item(block, done=False)
        )
        if block.kind != "call":
            yield self._about(block, "content_part.added", part=self._part(block))

    def grown(self, block: Block, text: str) -> Iterator[Json]:
        # A custom tool's input is a JSON string until it is whole.
        if (kind := self._kind(block)) != "custom_tool_call":
            scores: Json = {"logprobs": []} if kind == "message" else {}
            yield self._about(block, f"{_ITEMS[kind][1]}.delta", delta=text, **scores)

    def closed(self, block: Block) -> Iterator[Json]:
        if not block.whole:  # clients run whatever call is announced as done
            return
        item = self._item(block, done=True)
        _, events, field = _ITEMS[item["type"]]
        value = item.get(field, block.text)
        if item["type"] == "custom_tool_call":
            yield self._about(block, f"{events}.delta", delta=value)
        more: dict[str, Json] = {
            "message": {"logprobs": []},
            "function_call": {"name": item.get("name")},
        }
        yield self._about(block, f"{events}.done", **{field: value}, **more.get(item["type"], {}))
        if block.kind != "call":
            yield self._about(block, "content_part.done", part=self._part(block))
        yield self._event("output_item.done", output_index=block.index, item=item)

    def keep_alive(self) -> Json:
        return self._event("in_progress", response=self._response("in_progress"))

    def closing(self) -> Iterator[Json]:
        response = self.whole()
        yield self._event(response["status"], response=response)

    def failure(self, error: ApiError) -> Json:
        code = "invalid_prompt" if error.status_code == 400 else "server_error"
        failed = self._response("failed") | {"error": {"code": code, "message": error.detail}}
        return self._event("failed", response=failed)

    def whole(self) -> Json:
        finish, prompt = self.choice.ending, len(self.choice.request.prompt)
        cut = finish.reason == "length"
        response = self._response("incomplete" if cut else "completed") | self.notes()
        response["incomplete_details"] = {"reason": "max_output_tokens"} if cut else None
        response["output"] = [self._item(block, done=True) for block in self.blocks if block.whole]
        response["usage"] = {
            "input_tokens": prompt,
            "input_tokens_details": {
                "cached_tokens": finish.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": finish.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": finish.reasoning_tokens},
            "total_tokens": prompt + finish.completion_tokens,
        }
        self._keep(response)
        return response

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _about(self, block: Block, kind: str, **fields: Any) -> Json:
        place = {} if block.kind == "call" else {"content_index": 0}
        return self._event(
            kind, item_id=self._id(block), output_index=block.index, **place, **fields
        )

    def _kind(self, block: Block) -> str:
        if block.kind != "call":
            return "message" if block.kind == "text" else "reasoning"
        return "custom_tool_call" if self._declared[block.name].custom else "function_call"

    def _id(self, block: Block) -> str:
        return _ITEMS[self._kind(block)][0] + block.id

    def _part(self, block: Block) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        scores = logprob_entries(self.choice.logprobs) if block.parts else []
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": scores}

    def _item(self, block: Block, done: bool) -> Json:
        kind = self._kind(block)
        item: Json = {
            "id": self._id(block),
            "type": kind,
            "status": "completed" if done else "in_progress",
        }
        if kind == "message":
            return item | {"role": "assistant", "content": [self._part(block)] * done}
        if kind == "reasoning":
            sealed = THOUGHT_PREFIX + base64.b64encode(block.text.encode()).decode()
            return item | {
                "summary": [],
                "content": [self._part(block)] * done,
                "encrypted_content": sealed if done else None,
            }
        declared = self._declared[block.name]
        item |= {"call_id": block.call_id, "name": declared.name}
        item |= {"namespace": declared.namespace} if declared.namespace else {}
        if declared.custom:
            return item | {"input": custom_input(block.text) if done else ""}
        return item | {"arguments": block.text}

    def _response(self, status: str) -> Json:
        head = {"id": self.id, "object": "response", "created_at": self.created, "status": status}
        empty: Json = {"output": [], "error": None, "incomplete_details": None}
        return head | {"model": self.model} | empty | self._echo


def _echo(body: ResponsesRequest, sampling: Sampling) -> Json:
    """What each event with the whole response repeats of the request. It is written only once."""
    format, choice = body.text.format, body.tool_choice
    fields = {
        "instructions": body.instructions,
        "previous_response_id": body.previous_response_id,
        "tools": [tool.echo() for tool in body.tools if tool.is_ours],
        "ignored_tools": [tool.type for tool in body.tools if not tool.is_ours],
        "tool_choice": choice if isinstance(choice, str) else choice.model_dump(exclude_unset=True),
        "parallel_tool_calls": body.parallel_tool_calls,
        "text": {"format": ({"name": "response"} if "schema" in format else {}) | format},
        "reasoning": {"effort": body.reasoning.effort, "summary": None},
        "max_output_tokens": body.max_output_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "truncation": body.truncation,
        "store": body.store,
        "metadata": body.metadata,
    }
    return {name: RawJson(encode(value)) for name, value in fields.items()}
