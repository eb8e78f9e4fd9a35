"""A conversation's prompt."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError
from tokenizers import Tokenizer

from parsers.derivation.specimens import USER, after, common_prefix
from parsers.markers import marker_tokens, tags
from parsers.schemas import Tool
from parsers.shapes import Format
from parsers.transitions import Phase, starting_phase
from server.conversation import NO_PARAMETERS, Conversation
from server.errors import ApiError
from server.prompt import wording
from server.prompt.abilities import Abilities, find_abilities
from server.prompt.effort import EFFORTS, SWITCHES
from server.prompt.history import History
from server.prompt.probes import NEXT_TURN, USER_TURN, Probes
from server.prompt.splices import Splices, has_marks, mark
from server.prompt.template import Turn
from server.prompt.tokenizer import PromptTokenizer
from server.prompt.tools import ToolForms, as_tool

RESERVED = frozenset({
    *("messages", "tools", "conversations", "conversation", "turns", "continued", "self"),
    *("chat_template", "add_generation_prompt", "continue_final_message", "tokenize"),
    *("return_assistant_tokens_mask", "bos_token", "eos_token", "pad_token", "unk_token"),
    *("raise_exception", "strftime_now", "namespace", "range", "dict"),
})  # fmt: skip
_KWARGS = "chat_template_kwargs"
_BOOLEAN = TypeAdapter(bool)


class Prompt(NamedTuple):
    tokens: list[int]
    phase: Phase
    history_length: int


class Renderer:
    def __init__(
        self, tokenizer: Tokenizer, format: Format, probes: Probes, toolless: Probes | None = None
    ) -> None:
        """`toolless` is of the model's other template, if it has one for requests with no tools."""
        self.format = format
        added = (token.content for token in tokenizer.get_added_tokens_decoder().values())
        markers = tags(format) | marker_tokens(format, added)
        self.tokenizer = PromptTokenizer(tokenizer, probes.template.source, markers)
        self._with_tools = _TemplateRenderer(probes, format, self.tokenizer.defuse)
        self._without_tools = self._with_tools
        if toolless:
            self._without_tools = _TemplateRenderer(toolless, format, self.tokenizer.defuse)
        # One token more, because the reply's first characters may join the prompt's last token.
        ends = (_unrepeated_end(probes, thinking) for thinking in (True, False))
        self._unrepeated = max(len(self.tokenizer.encode(end, None)) for end in ends) + 1

    def prompt(
        self,
        conversation: Conversation,
        variables: dict[str, Any],
        limit: int | None,
        tenant: str = "",
    ) -> Prompt:
        text = self.text(conversation, variables)
        tokens = self.tokenizer.encode(text, limit, tenant=tenant)
        if not tokens:
            raise ApiError(
                "The chat template makes an empty prompt of these `messages`.", "messages"
            )
        phase = starting_phase(self.format, text, conversation.continued)
        return Prompt(tokens, phase, len(tokens) - self._unrepeated)

    def text(self, conversation: Conversation, variables: dict[str, Any]) -> str:
        """With the request's own markers still broken."""
        if reserved := RESERVED & variables.keys():
            raise ApiError(f"`{_KWARGS}` may not set `{min(reserved)}`.", _KWARGS)
        renderer = self._with_tools if conversation.tools else self._without_tools
        try:
            return renderer.text(conversation, variables)
        except ApiError as error:
            message = self.tokenizer.mend(error.detail)[:600]
            summary = message.partition(":")[0]  # A template's objection may quote the request.
            raise ApiError(message, error.param, summary=summary) from error


class _TemplateRenderer:
    def __init__(self, probes: Probes, format: Format, defuse: Callable[[Any], Any]) -> None:
        self._probes = probes
        self._format = format
        self._defuse = defuse
        self._tools = ToolForms(probes.template)
        self._history = History(probes, find_abilities(probes, format), format, defuse)
        self._plain_history = History(probes, Abilities(), format, defuse)

    def text(self, conversation: Conversation, given: dict[str, Any]) -> str:
        """A client sends its history again with every turn, so no history may be refused. If the
        template objects, it is asked again with less.
        """
        variables = self._defuse(self._variables(conversation, given))
        try:
            return self._render(conversation, variables, self._history, lenient=False)
        except Exception as error:  # A template may raise anything.
            objection = error
        if not self._probes.template.attempt([USER_TURN], None, variables):
            raise ApiError(f"The chat template refuses `{_KWARGS}`: {objection}", _KWARGS)
        for history in (self._history, self._plain_history):
            with suppress(Exception):
                return self._render(conversation, variables, history, lenient=True)
        message = f"The chat template cannot render these `messages`: {objection}"
        raise ApiError(message, "messages")

    def _render(
        self, conversation: Conversation, variables: Turn, history: History, lenient: bool
    ) -> str:
        functions = [self._defuse(_function(tool)) for tool in conversation.shown_tools]
        tools, instructions = [], ""
        if history.abilities.shows_tools:
            tools = self._tools.definitions(functions, tried=lenient)
        elif functions:
            instructions = wording.describe_tools(self._format, list(map(as_tool, functions)))
        splices, continued = Splices(self._format), conversation.continued
        turns = history.turns(conversation.messages, instructions, continued, splices)
        render = partial(self._probes.template.render, continued=continued, lenient=lenient)
        if lenient:  # The template may have objected for good reason, so each turn is traced.
            marks = {i: mark(i) for i, turn in enumerate(turns) if _has_text(turn)}
            traced = [
                turn | {"content": marks[i] + turn["content"]} if i in marks else turn
                for i, turn in enumerate(turns)
            ]
            if not has_marks(render(traced, tools, variables), marks.values()):
                raise ValueError("the template leaves a message out")
        return splices.apply(render(turns, tools, variables))

    def _variables(self, conversation: Conversation, given: dict[str, Any]) -> dict[str, Any]:
        given = {name: _as_boolean(value) for name, value in given.items()}
        effort, thinking = conversation.effort, conversation.thinking
        if given.get("reasoning_effort") in EFFORTS:
            effort = given.pop("reasoning_effort")
        for name in SWITCHES:
            if isinstance(given.get(name), str | int):
                try:
                    thinking = given[name] = _BOOLEAN.validate_python(given[name])
                except ValidationError:
                    raise ApiError(f"`{_KWARGS}.{name}` must be true or false.", _KWARGS) from None
        return self._probes.efforts.variables(effort, thinking) | given


def _as_boolean(value: Any) -> Any:
    """Settings pages send booleans as text, and to a template the text "false" is true."""
    is_word = isinstance(value, str) and value.lower() in ("true", "false")
    return value.lower() == "true" if is_word else value


def _has_text(turn: Turn) -> bool:
    return isinstance(turn["content"], str) and bool(turn["content"])


def _function(tool: Tool) -> Turn:
    described = {"description": tool.description} if tool.description else {}
    parameters = tool.parameters if isinstance(tool.parameters, dict) else NO_PARAMETERS
    return {"name": tool.name, **described, "parameters": parameters}


def _unrepeated_end(probes: Probes, thinking: bool) -> str:
    """The end of a prompt that the next turn's prompt may not repeat."""
    prompt = after(probes.render([USER_TURN], thinking), USER)
    later = after(probes.render([USER_TURN, probes.answer(), NEXT_TURN], thinking), USER)
    return prompt[len(common_prefix(prompt, later)) :]
