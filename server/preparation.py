"""Makes engine requests of a conversation or a plain prompt. Slow enough for a thread."""

import secrets
from dataclasses import replace
from typing import Any, NamedTuple

from parsers.grammar.frames import Demands
from parsers.grammar.reply import reply_grammar
from parsers.markers import MarkerTokens
from parsers.schemas import AnswerSchemaError, SchemaError
from scheduler.messages import Mode, Ready, Reins, Request, Sampling
from server.conversation import Conversation
from server.errors import ApiError, too_long
from server.loops import find_loop
from server.options import Options
from server.prompt.language import ModelText
from server.settings import Settings

SAMPLING_FIELDS = (
    *("temperature", "top_p", "top_k", "min_p", "logit_bias", "min_tokens", "ignore_eos"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)


class Asked(NamedTuple):
    """A request's options, with those that the dialects name differently."""

    options: Options
    owner: str  # which API key
    max_tokens: int | None = None
    choices: int = 1
    logprobs: int | None = None
    prediction: str = ""


class Preparer:
    def __init__(self, text: ModelText, model: Ready, settings: Settings) -> None:
        self.renderer = text.renderer
        self._defaults = text.defaults
        self._model = model
        self._settings = settings
        added = text.renderer.tokenizer.plain.get_added_tokens_decoder()
        self._markers = MarkerTokens(text.language.format, {t.content: i for i, t in added.items()})
        self._format = self._markers.seal(text.language.format)
        self._special = {i for i, token in added.items() if token.special} - text.language.ends

    def chat(self, conversation: Conversation, asked: Asked) -> list[Request]:
        conversation.check()
        variables = asked.options.chat_template_kwargs
        prompt = self.renderer.prompt(conversation, variables, self._model.max_length)
        tools, answer = conversation.callable_tools, conversation.answer
        must_call = conversation.choice.mode == "required"
        grammar = None
        if tools or answer:
            parallel = conversation.parallel and not conversation.choice.single
            demands = Demands(tools, must_call, parallel, *(answer or ()))
            try:
                grammar = reply_grammar(
                    self._format, self._markers, self._special, prompt.phase, demands
                )
            except SchemaError as error:
                field = "response_format" if isinstance(error, AnswerSchemaError) else "tools"
                raise ApiError(str(error), field) from error
        return self._requests(
            prompt.tokens,
            asked,
            phase=prompt.phase,
            tools={tool.name: tool.parameters for tool in tools},
            grammar=grammar,
            must_call=must_call,
            json_answer=answer is not None,
            reins=self._reins(conversation, asked.options),
            history_length=prompt.history_length,
        )

    def completion(
        self, prompt: str | list[int], asked: Asked, score_prompt: bool
    ) -> list[Request]:
        limit = self._model.max_length
        if isinstance(prompt, str):
            prompt = self.renderer.tokenizer.encode(prompt, limit, add_special_tokens=True)
        if not prompt:
            raise ApiError("`prompt` is empty.", "prompt")
        if len(prompt) >= limit:
            raise too_long(limit, str(len(prompt)))
        return self._requests(
            prompt, asked, score_prompt=score_prompt, history_length=len(prompt) - 1
        )

    def check_tokens(self, tokens: Any, field: str) -> None:
        size = self._model.vocab_size
        if outside := [token for token in tokens if not 0 <= token < size]:
            raise ApiError(
                f"`{field}` has token {outside[0]}, but ids run from 0 to {size - 1}.", field
            )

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
        return Reins(mode, options.thinking_budget, loop, bias, forbidden)

    def _requests(self, prompt: list[int], asked: Asked, **fields: Any) -> list[Request]:
        options = asked.options
        self.check_tokens(prompt, "prompt")
        self.check_tokens(options.logit_bias, "logit_bias")
        if asked.max_tokens is not None and options.min_tokens > asked.max_tokens:
            raise ApiError("`min_tokens` is more than the most tokens allowed.", "min_tokens")
        given = {name: getattr(options, name) for name in SAMPLING_FIELDS}
        given["max_tokens"] = asked.max_tokens
        chosen = self._defaults | {k: v for k, v in given.items() if v is not None}
        room = self._model.max_length - len(prompt)
        sampling = Sampling(min(chosen.pop("max_tokens", room), room), **chosen)
        seed = secrets.randbits(63) if options.seed is None else options.seed
        predicted = asked.prediction[: 16 * sampling.max_tokens]
        request = Request(
            0,
            prompt,
            sampling,
            stops=tuple(options.stop),
            logprobs=asked.logprobs,
            tenant=f"{asked.owner}:{options.cache_salt}",
            prediction=self.renderer.tokenizer.encode(predicted, None) if predicted else [],
            **fields,
        )
        seeds = (seed + (choice << 65) for choice in range(asked.choices))
        return [replace(request, sampling=replace(sampling, seed=own)) for own in seeds]
