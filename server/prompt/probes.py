"""Renders known turns through a template. Templates do not say what they do, so they are tried."""

import json
from collections.abc import Callable
from functools import cached_property
from itertools import product
from typing import Any

from parsers.derivation.specimens import (
    ANSWER,
    IDS,
    KEYS,
    MARKUP,
    NAMES,
    NEXT_USER,
    RESULT,
    STRINGS,
    SYSTEM,
    THOUGHT,
    TYPED,
    USER,
    VALUES,
    Specimens,
    after,
    before,
    between,
    common_prefix,
)
from server.prompt.effort import Efforts
from server.prompt.template import Template, Turn

ThoughtStyle = Callable[[Turn, str], Turn]

DESCRIPTION = "PROBE_DESCRIPTION"
USER_TURN: Turn = {"role": "user", "content": USER}
NEXT_TURN: Turn = {"role": "user", "content": NEXT_USER}
SYSTEM_TURN: Turn = {"role": "system", "content": SYSTEM}
_LONG_IDS = tuple(f"call_{call_id * 3}" for call_id in IDS)
_PROPERTIES = {key: {"type": "string", "description": "A key."} for key in KEYS}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": list(KEYS)}
_TOOLS = [
    {
        "type": "function",
        "function": {"name": n, "description": DESCRIPTION, "parameters": _PARAMETERS},
    }
    for n in NAMES
]


def in_fields(turn: Turn, text: str) -> Turn:
    return turn | dict.fromkeys(("reasoning_content", "reasoning", "thinking"), text)


def _as_part(turn: Turn, text: str) -> Turn:
    parts = [
        {"type": "thinking", "thinking": text},
        {"type": "text", "text": turn["content"] or ""},
    ]
    return turn | {"content": parts}


class Probes:
    """Finds the way in which a template wants each part of a turn, and then writes turns so."""

    def __init__(self, template: Template) -> None:
        self.template = template
        self.efforts = Efforts(template)
        self._tools = _TOOLS if template.attempt([USER_TURN], _TOOLS) else None
        self.needs_thought = False  # Every assistant's turn must have one, though it be empty.
        self.needs_thought = not self.render([USER_TURN, self.answer(), NEXT_TURN])
        self._ids: tuple[str, ...] = IDS
        self.takes_dicts = True  # or else it takes a call's arguments as JSON text
        self.no_content: str | None = ""  # what a turn that holds only calls has for content
        for takes_dicts, no_content in (*product((True, False), ("", None)), (True, "")):
            self.takes_dicts, self.no_content = takes_dicts, no_content
            if self.call():
                break
        if NAMES[0] not in between(self.render(self.round()), USER, VALUES[0]):
            # Kimi's templates print a call's id where the model writes its name.
            self._ids = tuple(f"functions.{name}:{index}" for index, name in enumerate(NAMES))
        self.with_thought = next(filter(self._shows_thought, (in_fields, _as_part)), None)

    def render(self, turns: list[Turn], thinking: bool | None = True, **options: bool) -> str:
        variables = self.efforts.variables(None, thinking)
        return self.template.attempt(turns, self._tools, variables, **options)

    def answer(self, content: str | None = ANSWER) -> Turn:
        turn = {"role": "assistant", "content": content}
        return in_fields(turn, "") if self.needs_thought else turn

    def round(
        self, arguments: Any = STRINGS, calls: int = 1, ids: tuple[str, ...] = ()
    ) -> list[Turn]:
        """A question, a turn with calls, and their results."""
        if not self.takes_dicts and not isinstance(arguments, str):
            arguments = json.dumps(arguments)
        pairs = list(zip(ids or self._ids, NAMES, strict=True))[:calls]
        tool_calls = [
            {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}
            for id_, name in pairs
        ]
        results = [
            {"role": "tool", "name": name, "content": RESULT, "tool_call_id": id_}
            for id_, name in pairs
        ]
        turn = self.answer(self.no_content) | {"tool_calls": tool_calls}
        return [USER_TURN, turn, *results]

    def round_with_preamble(self) -> list[Turn]:
        user, call, result = self.round()
        return [user, call | {"content": ANSWER}, result]

    def call(self, arguments: Any = STRINGS, calls: int = 1) -> str:
        """The specimen of a turn with calls. It is empty unless the template wrote them all."""
        turns = self.round(arguments, calls)
        text = self.render(turns) or self.render(turns[:2])  # It may have no role for results.
        text = between(text, USER, RESULT)
        return text if text.count(KEYS[0]) >= calls else ""

    def thoughtful(self, turns: list[Turn], style: ThoughtStyle | None = None) -> list[Turn]:
        style = style or self.with_thought or in_fields
        return [style(turn, THOUGHT) if turn["role"] == "assistant" else turn for turn in turns]

    @cached_property
    def specimens(self) -> Specimens:
        prompt, answered = self.render([USER_TURN]), [USER_TURN, self.answer()]
        answer = between(self.render([*answered, NEXT_TURN]), USER, NEXT_USER)
        late = self.render([*answered, SYSTEM_TURN, NEXT_TURN])
        handovers = (
            common_prefix(after(prompt, USER), before(answer, ANSWER)),
            after(answer, ANSWER),
            after(self.call(), VALUES[1]),
            between(late, ANSWER, SYSTEM) if SYSTEM in after(late, ANSWER) else "",
        )
        return Specimens(
            prompt=after(prompt, USER),
            thoughtless_prompt=after(self.render([USER_TURN], thinking=False), USER),
            answer=answer,
            thought_and_answer=after(self.render(self.thoughtful(answered), prompted=False), USER),
            thought_and_call=between(self.render(self.thoughtful(self.round())), USER, RESULT),
            answer_and_call=between(self.render(self.round_with_preamble()), USER, RESULT),
            call=self.call(),
            typed_call=self.call(TYPED),
            markup_call=self.call(MARKUP),
            two_calls=self.call(calls=2),
            instructions=before(prompt, USER),
            handovers="\n".join(handovers),
            takes_long_ids=not self.render(self.round())
            or bool(self.render(self.round(ids=_LONG_IDS))),
        )

    def _shows_thought(self, style: ThoughtStyle) -> bool:
        histories = self.round(), [USER_TURN, self.answer()]
        text = "".join(self.render(self.thoughtful(h, style), prompted=False) for h in histories)
        # A template that knows no such part prints the list as it is, quotes and all.
        return THOUGHT in text and not any(f"{q}{THOUGHT}{q}" in text for q in "'\"")
