"""Makes engine requests of a conversation or a plain prompt. Slow enough for a thread."""

import hashlib
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import replace
from threading import Lock
from typing import Any, NamedTuple

from cachetools import LRUCache, cached

from parsers.grammar.frames import Demands
from parsers.grammar.reply import ReplyGrammar, reply_grammar
from parsers.markers import MarkerTokens
from parsers.schemas import Answer, AnswerSchemaError, SchemaError
from parsers.shapes import PLAIN_TEXT, Format
from parsers.transitions import Phase
from scheduler.messages import Mode, Ready, Reins, Request, Sampling
from server import limits
from server.conversation import Adjustment, Conversation
from server.errors import ApiError, invalid_schema, too_long
from server.loops import find_loop
from server.options import Options
from server.prompt.call_ids import CallIds
from server.prompt.language import ModelText
from server.settings import Settings
from server.truncation.cut import Fitted, Truncator

SAMPLING_FIELDS = (
    *("temperature", "top_p", "top_k", "min_p", "logit_bias", "min_tokens", "ignore_eos"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "stop_token_ids"),
)
MOST_LISTED = 20  # relaxations of one tool's schema
CACHED_GRAMMAR_BYTES = 32 << 20  # of their text; the schemas beside it take several times that


class Prepared(NamedTuple):
    requests: list[Request]  # one for each choice
    call_ids: CallIds
    adjustments: list[Adjustment]


class Asked(NamedTuple):
    """A request's options, with those that the dialects name differently."""

    options: Options
    owner: str  # which API key
    max_tokens: int | None = None
    choices: int = 1
    logprobs: int | None = None
    prediction: str = ""

    @property
    def tenant(self) -> str:
        return f"{self.owner}:{self.options.cache_salt}"


class Preparer:
    def __init__(self, text: ModelText, model: Ready, settings: Settings) -> None:
        self.renderer = text.renderer
        self._defaults = text.defaults
        self._model = model
        self._settings = settings
        added = text.renderer.tokenizer.plain.get_added_tokens_decoder()
        self._markers = MarkerTokens(text.language.format, {t.content: i for i, t in added.items()})
        self._format = self._markers.seal(text.language.format)
        ends = text.language.ends | text.language.turn_ends
        self._special = {i for i, token in added.items() if token.special} - ends
        known = max([text.renderer.tokenizer.plain.get_vocab_size() - 1, *added])
        self._has_unknown_tokens = known >= model.vocab_size  # The model has no row for them.
        # An agent sends the same tools with every turn.
        grammars = LRUCache[bytes, ReplyGrammar](CACHED_GRAMMAR_BYTES, _grammar_size)
        self._cached_grammar = cached(grammars, _grammar_key, Lock())(self._new_grammar)

    def chat(self, conversation: Conversation, asked: Asked) -> Prepared:
        # Loops and call ids are still read from the whole history, whatever the model is shown.
        shown, prompt, dropped = self._fitted(conversation, asked)
        if self._has_unknown_tokens:
            self.check_tokens(prompt.tokens, "prompt")
        must_call = conversation.choice.mode == "required"
        parallel = conversation.parallel and not conversation.choice.single
        demands = Demands(conversation.callable_tools, must_call, parallel, conversation.answer)
        grammar = self._grammar(self._format, prompt.phase, demands, asked)
        requests = self._requests(
            prompt.tokens,
            asked,
            phase=prompt.phase,
            tools=grammar.schemas if grammar else {},
            grammar=grammar and grammar.source,
            must_call=must_call,
            structured=conversation.answer is not None,
            reins=self._reins(conversation, asked.options),
            history_length=prompt.history_length,
        )
        relaxed = [
            Adjustment("relaxed_schema", "tools", f"In the schema of `{name}`, {reason:.300}.")
            for name, reasons in (grammar.relaxations.items() if grammar else ())
            for reason in reasons[:MOST_LISTED]
        ]
        past = (call.id for message in conversation.messages for call in message.calls)
        call_ids = CallIds(self.renderer.format, past)
        adjustments = (dropped + shown.placeholders + relaxed)[: limits.ADJUSTMENTS]
        return Prepared(requests, call_ids, adjustments)

    def chunks(self, conversation: Conversation, asked: Asked) -> Iterator[Sequence[int]]:
        """The prompt's tokens, in runs. Unless it may be truncated, it need not fit the context."""
        if conversation.truncate:
            return iter([self._fitted(conversation, asked).prompt.tokens])
        conversation.check()
        text = self.renderer.text(conversation, asked.options.chat_template_kwargs)
        return (ids for ids, _ in self.renderer.tokenizer.chunks(text, False, asked.tenant))

    def completion(
        self, prompts: list[str | list[int]], answer: Answer | None, asked: Asked, scored: bool
    ) -> Prepared:
        limit, requests = self._model.max_length, []
        grammar = self._grammar(
            PLAIN_TEXT, Phase.CONTENT, Demands(answer=answer), asked, len(prompts)
        )
        for prompt in prompts:
            if isinstance(prompt, str):
                prompt = self.renderer.tokenizer.encode(
                    prompt, limit, add_special_tokens=True, tenant=asked.tenant
                )
            self.check_tokens(prompt, "prompt")
            if not prompt:
                raise ApiError("`prompt` is empty.", "prompt")
            if len(prompt) >= limit:
                raise too_long(limit, str(len(prompt)))
            requests += self._requests(
                prompt,
                asked,
                grammar=grammar and grammar.source,
                structured=answer is not None,
                score_prompt=scored,
                history_length=len(prompt) - 1,
            )
        return Prepared(requests, CallIds(PLAIN_TEXT, ()), [])

    def _fitted(self, conversation: Conversation, asked: Asked) -> Fitted:
        conversation.check()
        variables, limit = asked.options.chat_template_kwargs, self._model.max_length
        if conversation.truncate:
            truncator = Truncator(self.renderer, variables, limit, asked.tenant)
            return truncator.fit(conversation, asked.max_tokens)
        prompt = self.renderer.prompt(conversation, variables, limit, asked.tenant)
        return Fitted(conversation, prompt, [])

    def _grammar(
        self, format: Format, phase: Phase, demands: Demands, asked: Asked, prompts: int = 1
    ) -> ReplyGrammar | None:
        if not demands.tools and not demands.answer:
            return None
        grammar = self._cached_grammar(format, phase, demands, asked.tenant)
        choices = asked.choices * prompts
        if choices > 1 and choices * len(grammar.source) > limits.GRAMMAR_BYTES:
            raise ApiError(
                f"These schemas make a grammar of {len(grammar.source)} bytes. That times `n` "
                f"({choices}) may be {limits.GRAMMAR_BYTES} at most.",
                "n",
            )
        return grammar

    def _new_grammar(self, format: Format, phase: Phase, demands: Demands, _: str) -> ReplyGrammar:
        try:
            return reply_grammar(format, self._markers, self._special, phase, demands)
        except SchemaError as error:
            answer = demands.answer if isinstance(error, AnswerSchemaError) else None
            raise invalid_schema(str(error), answer.field if answer else "tools", error) from error

    def check_tokens(self, tokens: Any, field: str) -> None:
        size = self._model.vocab_size
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < size:
                message = f"`{field}` has token {token}, but ids run from 0 to {size - 1}."
                raise ApiError(message, field, summary=f"`{field}` has an unknown token.")

    def _reins(self, conversation: Conversation, options: Options) -> Reins:
        mode = options.steering or self._settings.steering
        loop = None
        if (
            mode is not Mode.OFF
            and conversation.callable_tools
            and conversation.choice.mode == "auto"
        ):
            loop = find_loop(conversation.messages, options.polling_tools)
        bias = self._settings.loop_bias if options.loop_bias is None else options.loop_bias
        forbidden = () if conversation.callable_tools else tuple(t.name for t in conversation.tools)
        return Reins(mode, options.thinking_budget, loop, bias, forbidden, in_chat=True)

    def _requests(self, prompt: list[int], asked: Asked, **fields: Any) -> list[Request]:
        options = asked.options
        self.check_tokens(options.logit_bias, "logit_bias")
        self.check_tokens(options.stop_token_ids, "stop_token_ids")
        if asked.max_tokens is not None and options.min_tokens > asked.max_tokens:
            raise ApiError("`min_tokens` is more than the most tokens allowed.", "min_tokens")
        given = {name: getattr(options, name) for name in SAMPLING_FIELDS}
        given["max_tokens"] = asked.max_tokens
        chosen = self._defaults | {k: v for k, v in given.items() if v is not None}
        room = self._model.max_length - len(prompt)
        sampling = Sampling(min(chosen.pop("max_tokens", room), room), **chosen)
        seed = secrets.randbits(63) if options.seed is None else options.seed
        predicted = asked.prediction[: min(16 * sampling.max_tokens, limits.UNBROKEN_CHARACTERS)]
        request = Request(
            0,
            prompt,
            sampling,
            stops=tuple(options.stop),
            logprobs=asked.logprobs,
            tenant=asked.tenant,
            owner=asked.owner,
            prediction=self.renderer.tokenizer.encode(predicted, None, tenant=asked.tenant),
            **fields,
        )
        seeds = (seed + (choice << 65) for choice in range(asked.choices))
        return [replace(request, sampling=replace(sampling, seed=own)) for own in seeds]


def _grammar_key(format: Format, phase: Phase, demands: Demands, tenant: str) -> bytes:
    return hashlib.sha256(repr((format.name, phase, demands, tenant)).encode()).digest()


def _grammar_size(grammar: ReplyGrammar) -> int:
    return len(grammar.source) + len(repr(grammar.schemas)) + len(repr(grammar.relaxations))
