"""Rewrites a conversation into the messages that one template can render without losing any."""

import re
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

from parsers.events import Call
from parsers.shapes import Elements, Format, Named
from parsers.writer import write_calls
from server import bodies
from server.conversation import Message, PastCall, as_json
from server.errors import ApiError
from server.prompt import wording
from server.prompt.abilities import Abilities
from server.prompt.call_ids import is_ours
from server.prompt.pairing import paired
from server.prompt.probes import Probes
from server.prompt.splices import Splices
from server.prompt.template import Turn

_BROKEN = "malformed_arguments"  # the key under which arguments that are not JSON are shown
_AWKWARD = re.compile(r"""['"\\]|^\s|\s$""")


class History:
    def __init__(
        self, probes: Probes, abilities: Abilities, format: Format, defuse: Callable[[Any], Any]
    ) -> None:
        self.abilities = abilities
        self._probes = probes
        self._format = format
        self._defuse = defuse

    def turns(
        self, messages: list[Message], instructions: str, continued: bool, splices: Splices
    ) -> list[Turn]:
        """`instructions` are ours, already safe, and join the system prompt."""
        can = self.abilities
        messages = list(paired([self._safe(message) for message in messages], self._format))
        if not can.takes_empty_answer:
            kept = len(messages) - continued
            messages = [m for m in messages[:kept] if not _is_empty_answer(m)] + messages[kept:]
        if not can.takes_parallel_calls:
            messages = list(_one_call_a_turn(messages))
        if not can.shows_results:
            messages = list(_results_as_user(messages))
        messages = self._with_user_turns(self._placed_system(messages, instructions), continued)
        return [self._turn(message, splices) for message in self._merged_runs(messages)]

    def _safe(self, message: Message) -> Message:
        content, reasoning = message.content, message.reasoning
        thinking = self._format.thinking
        # Some clients keep a thought inside the content, as other servers sent it.
        if (
            message.role == "assistant"
            and thinking
            and content.lstrip().startswith(thinking.opener)
        ):
            thought, closed, rest = content.lstrip().partition(thinking.closer)
            if closed and not reasoning:
                content = rest.lstrip("\n")
                reasoning = thought.removeprefix(thinking.opener).strip("\n")
        content, reasoning, name = map(self._defuse, (content, reasoning, message.name))
        return message._replace(content=content, reasoning=reasoning, name=name)

    def _placed_system(self, messages: list[Message], instructions: str) -> list[Message]:
        """A late system message stays where it is, or every cached page after the first is lost."""
        can = self.abilities
        lead = next((i for i, m in enumerate(messages) if m.role != "system"), len(messages))
        texts = [message.content for message in messages[:lead]]
        texts += [instructions] if instructions else []
        rest = [
            m._replace(role="user") if m.role == "system" and not can.shows_late_system else m
            for m in messages[lead:]
        ]
        first = Message("system" if can.shows_system else "user", "\n\n".join(texts))
        return [first, *rest] if texts else rest

    def _with_user_turns(self, messages: list[Message], continued: bool) -> list[Message]:
        can, filler = self.abilities, Message("user", wording.GO_ON)
        lead = 1 if messages and messages[0].role == "system" else 0
        starts_with_user = any(message.role == "user" for message in messages[lead : lead + 1])
        if not messages or not (starts_with_user or can.starts_without_user):
            messages = [*messages[:lead], filler, *messages[lead:]]
        if messages[-1].role == "assistant" and not (continued or can.ends_without_user):
            messages = [*messages, filler]
        return messages

    def _merged_runs(self, messages: list[Message]) -> Iterator[Message]:
        """For templates that insist that user and assistant take turns."""
        takes_runs = {
            "user": self.abilities.takes_user_runs,
            "assistant": self.abilities.takes_assistant_runs,
        }
        for role, group in groupby(messages, lambda message: message.role):
            run = list(group)
            if takes_runs.get(role, True):
                yield from run
            else:  # Only the last can have calls, since results follow those.
                content = "\n\n".join(message.content for message in run if message.content)
                reasoning = "\n\n".join(message.reasoning for message in run if message.reasoning)
                yield run[-1]._replace(content=content, reasoning=reasoning)

    def _turn(self, message: Message, splices: Splices) -> Turn:
        probes = self._probes
        turn: Turn = probes.answer() if message.role == "assistant" else {"role": message.role}
        turn["content"] = message.content
        if message.name:
            turn["name"] = self._defuse(message.name) if message.role == "tool" else message.name
        if message.role == "tool":
            turn["tool_call_id"] = self._defuse(message.call_id)
        if message.calls:
            turn |= self._with_calls(message, splices)
        if message.reasoning and probes.with_thought:
            return probes.with_thought(turn, message.reasoning)
        return turn

    def _with_calls(self, message: Message, splices: Splices) -> Turn:
        arguments = [_parsed(call.arguments) for call in message.calls]
        pairs = list(zip(message.calls, arguments, strict=True))
        if not self.abilities.shows_calls or any(map(self._is_spoiled, arguments)):
            own = [Call(self._defuse(call.name), self._as_text(call, a)) for call, a in pairs]
            return {"content": message.content + write_calls(self._format, own)}
        calls, content = [self._call(*pair) for pair in pairs], message.content
        if content and not self.abilities.shows_preamble:
            calls[0]["function"]["name"] += splices.preamble(content)
            content = ""
        return {"content": content or self._probes.no_content, "tool_calls": calls}

    def _is_spoiled(self, arguments: dict[str, Any]) -> bool:
        """Whether the template would write these arguments so that they read back as others."""
        can = self.abilities
        return any(
            (not can.keeps_strings and _AWKWARD.search(value))
            if isinstance(value, str)
            else not can.keeps_types
            for value in arguments.values()
        )

    def _call(self, call: PastCall, arguments: dict[str, Any]) -> Turn:
        as_text = not self._probes.takes_dicts or (
            self.abilities.keeps_spacing and is_ours(call.id)
        )
        shown = self._as_text(call, arguments) if as_text else self._defuse(arguments)
        body = self._format.frames[0].bodies[0]
        if isinstance(body, Named) and isinstance(body.arguments, Elements):
            shown = _with_nulls_spelled(shown)
        function = {"name": self._defuse(call.name), "arguments": shown}
        return {"id": self._defuse(call.id), "type": "function", "function": function}

    def _as_text(self, call: PastCall, arguments: dict[str, Any]) -> str:
        """A call of ours goes back as the model spaced it, so that the prefix cache has it."""
        safe = self._defuse(arguments)
        intact = is_ours(call.id) and safe == arguments and arguments and _BROKEN not in arguments
        is_safe = intact and self._defuse(call.arguments) == call.arguments
        return call.arguments if is_safe else as_json(safe)


def _parsed(arguments: str) -> dict[str, Any]:
    if arguments.strip() in ("", "null"):
        return {}
    try:
        return bodies.parse(arguments.encode())  # The same limits hold inside a string.
    except ApiError:
        return {_BROKEN: arguments}


def _with_nulls_spelled(value: Any) -> Any:
    """Elements have no types, so the word reads back as a null, which a template may leave out."""
    if isinstance(value, dict):
        return {key: _with_nulls_spelled(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_nulls_spelled(item) for item in value]
    return "null" if value is None else value


def _is_empty_answer(message: Message) -> bool:
    return message.role == "assistant" and not message.content and not message.calls


def _one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """The messages are paired, so each turn's results follow it in order."""
    rest = iter(messages)
    for message in rest:
        if not message.calls:
            yield message
        for number, call in enumerate(message.calls):
            yield (Message("assistant") if number else message)._replace(calls=(call,))
            yield next(rest)


def _results_as_user(messages: list[Message]) -> Iterator[Message]:
    for is_result, run in groupby(messages, lambda message: message.role == "tool"):
        if is_result:
            results = [wording.describe_result(message.content) for message in run]
            yield Message("user", "\n".join([*results, wording.AFTER_RESULTS]))
        else:
            yield from run
