"""A chat template, and what it can do. Templates do not say, so each ability is tried at start."""

import json
from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from parsers.events import fold
from parsers.formats import FORMATS, match_signature
from parsers.parser import Parser
from parsers.shapes import Format
from parsers.transitions import Phase

Turn = dict[str, Any]  # a message as templates take it

_ARGUMENTS = {"probe_key": "PROBE_VALUE"}
_VERBATIM = '{ "probe_key":"PROBE_VALUE" }'
_PARAMETERS = {
    "type": "object",
    "properties": {"probe_key": {"type": "string", "description": "A key."}},
}
_TOOL = {"name": "probe_tool", "description": "PROBE_TOOL", "parameters": _PARAMETERS}
_USER: Turn = {"role": "user", "content": "PROBE_USER"}
_ANSWER: Turn = {"role": "assistant", "content": "PROBE_ANSWER"}
_SYSTEM: Turn = {"role": "system", "content": "PROBE_SYSTEM"}


def _as_part(turn: Turn, text: str) -> Turn:
    parts = [{"type": "thinking", "thinking": text}, {"type": "text", "text": turn["content"]}]
    return turn | {"content": parts}


_REASONING_STYLES: tuple[Callable[[Turn, str], Turn], ...] = (
    lambda turn, text: turn | {"reasoning_content": text},
    lambda turn, text: turn | {"thinking": text},
    _as_part,
)


class Template:
    def __init__(self, source: str, variables: dict[str, Any]) -> None:
        """`variables` are the tokenizer's named tokens. Raises if no conversation renders."""
        self.source = source
        self._variables = variables
        self.render([_USER])
        self.shows_tools = "PROBE_TOOL" in self._try([_USER])
        # Mistral Nemo's drops the system prompt unless the last message is the user's.
        histories = [_SYSTEM, _USER], [_SYSTEM, _USER, _ANSWER]
        self.shows_system = all("PROBE_SYSTEM" in self._try(turns) for turns in histories)
        late = self._try([_USER, _ANSWER, _SYSTEM, _USER])
        self.shows_late_system = late.find("PROBE_SYSTEM") > late.find("PROBE_ANSWER")
        self.takes_runs = self._try([_USER, _USER]).count("PROBE_USER") == 2
        self.takes_dicts = "PROBE_VALUE" in self._try(_round(_ARGUMENTS))
        self.takes_strings = _VERBATIM in self._try(_round(_VERBATIM))
        self.shows_calls = self.takes_dicts or self.takes_strings
        self._arguments = _ARGUMENTS if self.takes_dicts else json.dumps(_ARGUMENTS)
        one, two = (self._try(_round(self._arguments, calls)) for calls in (1, 2))
        self.takes_parallel_calls = two.count("PROBE_VALUE") == 2 or not self.shows_calls
        # A template that prints whatever role it is given was not trained on this one.
        self.shows_results = "PROBE_RESULT" in one and "tool" in source
        self.with_reasoning = next(filter(self._shows_reasoning, _REASONING_STYLES), None)
        self.takes_thought_and_preamble = self._shows_reasoning(self.with_reasoning, "PROBE_ANSWER")

    def render(
        self,
        turns: list[Turn],
        tools: list[Turn] | None = None,
        *,
        continued: bool = False,
        **variables: Any,
    ) -> str:
        texts, _ = render_jinja_template(
            [turns],
            tools=tools,
            chat_template=self.source,
            add_generation_prompt=not continued,
            continue_final_message=continued,
            **self._variables | variables,
        )
        return texts[0]

    def generation_prompts(self) -> list[str]:
        """Those ends of a prompt that the next turn's prompt may not repeat."""
        ends = []
        for thinking in (True, False):
            prompt = self._try([_USER], enable_thinking=thinking, thinking=thinking)
            later = self._try([_USER, _ANSWER, _USER], enable_thinking=thinking, thinking=thinking)
            start = max(prompt.find("PROBE_USER"), 0)
            pairs = zip(prompt[start:], later[later.find("PROBE_USER") :], strict=False)
            kept = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
            ends.append(prompt[start + kept :])
        return ends

    def recognise(self) -> Format:
        """The format whose parser reads back a call that the template has written."""
        signed = match_signature(self.source)
        rendered = self._try(_round(self._arguments))
        turn = rendered.partition("PROBE_USER")[2].partition("PROBE_RESULT")[0]
        readers = {f: left for f in FORMATS.values() if (left := _unread(f, turn)) is not None}
        # A format with no markers reads a call out of anything, so it cannot overrule a signature.
        marked = [format for format in readers if format.frames[0].opener or not signed]
        if signed and (signed in readers or not marked or signed.messages):
            return signed
        return min(marked, key=readers.__getitem__, default=FORMATS["smollm2"])

    def _shows_reasoning(
        self, style: Callable[[Turn, str], Turn] | None, content: str = ""
    ) -> bool:
        if style is None:
            return False
        user, turn, result = _round(self._arguments)
        text = self._try([user, style(turn | {"content": content}, "PROBE_THOUGHT"), result])
        return "PROBE_THOUGHT" in text and not any(f"{q}PROBE_THOUGHT{q}" in text for q in "'\"")

    def _try(self, turns: list[Turn], **variables: Any) -> str:
        try:
            return self.render(turns, [{"type": "function", "function": _TOOL}], **variables)
        except Exception:  # a template may raise anything, and here that only means "no"
            return ""


def _round(arguments: Any, calls: int = 1) -> list[Turn]:
    ids = [f"probe000{index}" for index in range(calls)]
    function = {"name": "probe_tool", "arguments": arguments}
    tool_calls = [{"id": id_, "type": "function", "function": function} for id_ in ids]
    result = {"role": "tool", "name": "probe_tool", "content": "PROBE_RESULT"}
    turn = {"role": "assistant", "content": "", "tool_calls": tool_calls}
    return [_USER, turn, *(result | {"tool_call_id": id_} for id_ in ids)]


def _unread(format: Format, turn: str) -> int | None:
    """How much text is left over once the probe's call is read. None if it is not read."""
    parser = Parser(replace(format, thinking=None), {"probe_tool": _PARAMETERS}, Phase.CONTENT)
    read = fold(parser.feed(turn) + parser.finish())
    is_read = [json.loads(call.arguments) for call in read.calls] == [_ARGUMENTS]
    return len(read.content) if is_read else None
