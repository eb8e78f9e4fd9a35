"""The reply of /v1/chat/completions."""

from collections.abc import Iterator

from parsers.events import Call, CallArguments, CallEnd, CallStart, Content, Event, Reasoning, fold
from scheduler.messages import Logprob, Update
from server.dialects.chat_request import ChatRequest
from server.dialects.parts import custom_input
from server.dialects.writer import Choice, Json, Writer, logprob_entries
from server.preparation import Prepared


def usage(choices: list[Choice], each: int) -> Json:
    """`each` choices in a row share a prompt, which counts once."""
    prompt = sum(len(choice.request.prompt) for choice in choices[::each])
    completion = sum(choice.ending.completion_tokens for choice in choices)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {
            "cached_tokens": sum(c.ending.cached_tokens for c in choices[::each])
        },
        "completion_tokens_details": {
            "reasoning_tokens": sum(c.ending.reasoning_tokens for c in choices)
        },
    }


class ChatWriter(Writer):
    id_prefix = "chatcmpl-"

    def __init__(self, model: str, prepared: Prepared, body: ChatRequest) -> None:
        super().__init__(model, prepared)
        # The body is not kept, since a large one takes much memory for as long as the reply.
        self._legacy = body.legacy
        self._include_usage = body.stream_options.include_usage
        self._custom_tools = body.custom_tools
        self._custom_calls: dict[int, Call] = {}  # by choice: the one being written

    def opening(self) -> Iterator[Json]:
        for index in range(len(self.choices)):
            yield self._chunk(index, {"role": "assistant", "content": ""})

    def chunks(self, index: int, update: Update) -> Iterator[Json]:
        deltas = [delta for event in update.events if (delta := self._delta(index, event))]
        logprobs = update.logprobs
        for delta in deltas or [{}] * bool(logprobs):
            yield self._chunk(index, delta, logprobs)
            logprobs = []
        if (choice := self.choices[index]).finish:
            yield self._chunk(index, {}, reason=self._reason(choice)) | self._notes(index)

    def keep_alive(self) -> Json:
        return self._chunk(
            next(i for i, choice in enumerate(self.choices) if not choice.finish), {}
        )

    def closing(self) -> Iterator[Json]:
        if self._include_usage:
            totals = {"choices": [], "usage": usage(self.choices, len(self.choices))}
            yield self._head("chat.completion.chunk") | totals | self._notes()

    def whole(self) -> Json:
        choices = [
            {
                "index": index,
                "message": self._message(choice),
                "logprobs": self._logprobs(choice.logprobs),
                "finish_reason": self._reason(choice),
            }
            for index, choice in enumerate(self.choices)
        ]
        totals = {"choices": choices, "usage": usage(self.choices, len(self.choices))}
        return self._head("chat.completion") | totals | self._notes()

    def _head(self, kind: str) -> Json:
        return {"id": self.id, "object": kind, "created": self.created, "model": self.model}

    def _chunk(
        self,
        index: int,
        delta: Json,
        logprobs: list[Logprob] | None = None,
        reason: str | None = None,
    ) -> Json:
        scores = self._logprobs(logprobs) if logprobs else None
        choice = {"index": index, "delta": delta, "logprobs": scores, "finish_reason": reason}
        return self._head("chat.completion.chunk") | {"choices": [choice]}

    def _notes(self, only: int | None = None) -> Json:
        notes = dict(self.adjustments)
        for index in range(len(self.choices)) if only is None else [only]:
            for field, entries in self.choices[index].notes().items():
                notes.setdefault(field, []).extend(entry | {"choice": index} for entry in entries)
        return notes

    def _logprobs(self, logprobs: list[Logprob]) -> Json | None:
        wanted = self.choices[0].request.logprobs is not None
        return {"content": logprob_entries(logprobs), "refusal": None} if wanted else None

    def _reason(self, choice: Choice) -> str:
        reason = choice.ending.reason
        return "function_call" if self._legacy and reason == "tool_calls" else reason

    def _delta(self, choice: int, event: Event) -> Json | None:
        """A custom tool's call goes in one piece, since its input must be decoded from JSON."""
        custom = self._custom_calls.get(choice)
        match event:
            case Content(text):
                return {"content": text}
            case Reasoning(text):
                return {"reasoning": text}
            case CallStart(_, name) if name in self._custom_tools:
                self._custom_calls[choice] = Call(name, "")
                return None
            case CallArguments(_, text) if custom:
                custom.arguments += text
                return None
            case CallEnd(index) if custom:
                call = {"index": index} | self._call(index, custom.name, custom.arguments)
            case CallStart(index, name):
                self._custom_calls.pop(choice, None)
                call = {"index": index} | self._call(index, name, "")
            case CallArguments(index, text):
                call = {"index": index, "function": {"arguments": text}}
            case _:
                return None
        return {"function_call": call["function"]} if self._legacy else {"tool_calls": [call]}

    def _call(self, index: int, name: str, arguments: str) -> Json:
        call_id = self.call_ids.new(name, index)
        if name in self._custom_tools:
            custom = {"name": name, "input": custom_input(arguments)}
            return {"id": call_id, "type": "custom", "custom": custom}
        return {
            "id": call_id,
            "type": "function",
            "function": {"name": name, "arguments": arguments},
        }

    def _message(self, choice: Choice) -> Json:
        turn = fold(choice.events)
        content = turn.content or (None if turn.calls else "")
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        if turn.reasoning:
            message["reasoning"] = turn.reasoning
        if calls := [self._call(i, call.name, call.arguments) for i, call in enumerate(turn.calls)]:
            message |= (
                {"function_call": calls[0]["function"]} if self._legacy else {"tool_calls": calls}
            )
        return message
