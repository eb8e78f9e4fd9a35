"""A conversation's prompt."""

from typing import Any, NamedTuple

from tokenizers import Tokenizer

from parsers.markers import tags
from parsers.schemas import Tool
from parsers.shapes import Format
from parsers.transitions import Phase, starting_phase
from server.conversation import NO_PARAMETERS, Conversation
from server.errors import ApiError
from server.prompt import wording
from server.prompt.history import History
from server.prompt.template import Template, Turn
from server.prompt.tokenizer import PromptTokenizer

RESERVED = frozenset({
    *("messages", "tools", "conversations", "conversation", "turns", "continued", "self"),
    *("chat_template", "add_generation_prompt", "continue_final_message", "tokenize"),
    *("return_assistant_tokens_mask", "bos_token", "eos_token", "pad_token", "unk_token"),
    *("raise_exception", "strftime_now", "namespace", "range", "dict"),
})  # fmt: skip
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
# For templates that name the variable differently or know fewer levels: one value for each above.
_EFFORT_VARIABLES = {
    "harmony": ("reasoning_effort", "low low low medium high high high"),
    "atem": ("reasoning_strength", "low low low medium high high high"),
    "kimi_k3": ("thinking_effort", "low low low high high max max"),
}


class Prompt(NamedTuple):
    tokens: list[int]
    phase: Phase
    history_length: int


class Renderer:
    def __init__(self, tokenizer: Tokenizer, template: Template, format: Format) -> None:
        self.format = format
        self.tokenizer = PromptTokenizer(tokenizer, template.source, tags(format))
        self._template = template
        self._history = History(template, format, self.tokenizer.defuse)
        ends = template.generation_prompts()
        # One token more, because the reply's first characters may join the prompt's last token.
        self._unrepeated = max(len(self.tokenizer.encode(end, None)) for end in ends) + 1

    def prompt(
        self, conversation: Conversation, variables: dict[str, Any], limit: int | None
    ) -> Prompt:
        text = self.text(conversation, variables)
        tokens = self.tokenizer.encode(text, limit)
        if not tokens:
            raise ApiError(
                "The chat template makes an empty prompt of these `messages`.", "messages"
            )
        phase = starting_phase(self.format, text, conversation.continued)
        return Prompt(tokens, phase, len(tokens) - self._unrepeated)

    def text(self, conversation: Conversation, variables: dict[str, Any]) -> str:
        """With the request's own markers still broken."""
        if reserved := RESERVED & variables.keys():
            message = f"`chat_template_kwargs` may not set `{min(reserved)}`."
            raise ApiError(message, "chat_template_kwargs")
        defuse = self.tokenizer.defuse
        variables = defuse(self._thinking_variables(conversation) | variables)
        tools = [defuse(_definition(tool)) for tool in conversation.tools]
        instructions = ""
        if tools and not self._template.shows_tools:
            instructions, tools = wording.describe_tools(self.format, tools), []
        try:
            turns = self._history.turns(conversation.messages, instructions)
            return self._render(turns, tools, conversation.continued, variables)
        except Exception as error:  # a template may raise anything
            reason = self.tokenizer.mend(str(error))[:500]
            raise ApiError(
                f"The chat template cannot render these `messages`: {reason}", "messages"
            ) from error

    def _render(
        self, turns: list[Turn], tools: list[Turn], continued: bool, variables: Turn
    ) -> str:
        try:
            return self._template.render(turns, tools or None, continued=continued, **variables)
        except Exception:
            if not tools:
                raise
        # Several templates assume descriptions and types that the API leaves optional.
        tools = [tool | {"function": _filled(tool["function"])} for tool in tools]
        return self._template.render(turns, tools, continued=continued, **variables)

    def _thinking_variables(self, conversation: Conversation) -> dict[str, Any]:
        effort, thinking = conversation.effort, conversation.thinking
        if thinking is False:
            effort = "none"
        variables: dict[str, Any] = {}
        if effort is not None:
            thinking = effort != "none"
            variables["reasoning_effort"] = effort
        if thinking is not None:
            variables |= {"enable_thinking": thinking, "thinking": thinking}
        if effort in EFFORTS and self.format.name in _EFFORT_VARIABLES:
            name, levels = _EFFORT_VARIABLES[self.format.name]
            variables[name] = levels.split()[EFFORTS.index(effort)]
        return variables


def _definition(tool: Tool) -> Turn:
    described = {"description": tool.description} if tool.description else {}
    function = {"name": tool.name, **described, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def _filled(function: Turn) -> Turn:
    def fill(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return {"type": "any", "description": ""}
        schema = {k: v for k, v in schema.items() if v is not None}
        properties = {key: fill(item) for key, item in schema.get("properties", {}).items()}
        return (
            {"type": "any", "description": ""}
            | schema
            | ({"properties": properties} if properties else {})
        )

    return (
        {"description": ""}
        | function
        | {"parameters": fill(NO_PARAMETERS | function["parameters"])}
    )
