"""/v1/completions: text or token ids in, text out, with no template and no parsing."""

from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, StrictInt

from parsers.events import Event, fold
from scheduler.messages import Logprob, Update
from server import limits
from server.dialects.chat_reply import usage
from server.dialects.chat_request import StreamOptions
from server.dialects.constraints import Constrained
from server.dialects.writer import Json, Writer, token_text
from server.errors import ApiError, unsupported
from server.options import ListOf, TokenLimitOrZero
from server.preparation import Asked, Prepared


def _as_batch(prompt: Any) -> Any:
    is_batch = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
    return prompt if is_batch else [prompt]


_Prompt = str | ListOf[StrictInt]


class CompletionRequest(Constrained):
    prompt: Annotated[
        ListOf[_Prompt], BeforeValidator(_as_batch, json_schema_input_type=_Prompt | list[_Prompt])
    ]
    max_tokens: TokenLimitOrZero = 16
    n: int = Field(1, ge=1)
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=limits.TOP_LOGPROBS)
    stream_options: StreamOptions = StreamOptions()
    suffix: str = ""
    best_of: int = 1

    def asked(self, owner: str) -> Asked:
        if self.suffix:
            raise unsupported("suffix", "filling in the middle")
        if self.best_of > self.n:
            raise unsupported("best_of", "choosing among candidates")
        if self.n * len(self.prompt) > limits.CHOICES:
            raise ApiError(f"`n` times the number of prompts may be {limits.CHOICES} at most.", "n")
        return Asked(self, owner, self.max_tokens, self.n, self.logprobs)


class CompletionWriter(Writer):
    id_prefix = "cmpl-"

    def __init__(
        self,
        model: str,
        prepared: Prepared,
        body: CompletionRequest,
        decode: Callable[[list[int]], str],
    ):
        super().__init__(model, prepared)
        self._body = body
        self._decode = decode
        self._offsets = [0] * len(self.choices)  # of the next token, when streaming
        self._begun: set[int] = set()

    def opening(self) -> Iterator[Json]:
        return iter(())

    def chunks(self, index: int, update: Update) -> Iterator[Json]:
        choice = self._choice(index, update.events, update.logprobs, first=index not in self._begun)
        self._begun.add(index)
        if choice["text"] or update.logprobs or update.end:
            yield self._reply([choice])

    def keep_alive(self) -> Json:
        index = next(i for i, choice in enumerate(self.choices) if not choice.finish)
        return self._reply([{"index": index, "text": "", "logprobs": None, "finish_reason": None}])

    def closing(self) -> Iterator[Json]:
        if self._body.stream_options.include_usage:
            yield self._reply([]) | {"usage": usage(self.choices, self._body.n)}

    def whole(self) -> Json:
        choices = [
            self._choice(i, c.events, c.logprobs, first=True) for i, c in enumerate(self.choices)
        ]
        return self._reply(choices) | {"usage": usage(self.choices, self._body.n)}

    def _reply(self, choices: list[Json]) -> Json:
        head = {"id": self.id, "object": "text_completion", "created": self.created}
        return head | {"model": self.model, "choices": choices}

    def _choice(
        self, index: int, events: list[Event], logprobs: list[Logprob], first: bool
    ) -> Json:
        choice, text = self.choices[index], fold(events).content
        tokens = [token_text(own.token) for own in logprobs]
        scores: list[float | None] = [own.logprob for own in logprobs]
        # Tokens that decode alike share a key, and the likelier must be the one that stays.
        best: list[Json | None] = [
            {token_text(t): p for t, p in own.best[::-1]} for own in logprobs
        ]
        if first:
            self._offsets[index] = 0
        if first and self._body.echo:
            given = self._body.prompt[index // self._body.n]
            text = (given if isinstance(given, str) else self._decode(given)) + text
            # Nothing comes before a prompt's first token, so it has no probability.
            tokens, scores, best = (
                [self._decode(choice.request.prompt[:1]), *tokens],
                [None, *scores],
                [None, *best],
            )
        *offsets, self._offsets[index] = accumulate(map(len, tokens), initial=self._offsets[index])
        table = {
            "tokens": tokens,
            "token_logprobs": scores,
            "top_logprobs": best,
            "text_offset": offsets,
        }
        return {
            "index": index,
            "text": text,
            "logprobs": None if self._body.logprobs is None else table,
            "finish_reason": choice.finish and choice.finish.reason,
        }
