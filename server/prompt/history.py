"""Rewrites a conversation into the messages that one template can render without losing any."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count, groupby
from typing import Any

from parsers.events import Call
from parsers.shapes import Format
from parsers.writer import write_calls
from server.conversation import Message, PastCall, as_json
from server.prompt import wording
from server.prompt.call_ids import fitted, is_ours
from server.prompt.template import Template, Turn

_BROKEN = (
    "malformed_arguments"  # the key under which a template is shown arguments that are not JSON
)


class History:
    def __init__(self, template: Template, format: Format, defuse: Callable[[Any], Any]) -> None:
        self._template = template
        self._format = format
        self._defuse = defuse

    def turns(self, messages: list[Message], instructions: str) -> list[Turn]:
        """`instructions` are ours, already safe, and join the system prompt."""
        template = self._template
        messages = [self._safe(message) for message in _paired(messages)]
        if not template.takes_parallel_calls:
            messages = list(_one_call_a_turn(messages))
        if not template.shows_results:
            messages = list(_results_as_user(messages))
        messages = self._placed_system(messages, instructions)
        if not template.takes_runs:
            messages = _merged_runs(messages)
        return [self._turn(message) for message in messages]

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
                content, reasoning = (
                    rest.lstrip("\n"),
                    thought.removeprefix(thinking.opener).strip("\n"),
                )
        content, reasoning, name = self._defuse([content, reasoning, message.name])
        return replace(message, content=content, reasoning=reasoning, name=name)

    def _placed_system(self, messages: list[Message], instructions: str) -> list[Message]:
        """A late system message stays where it is, or every cached page after the first is lost."""
        template = self._template
        lead = next((i for i, m in enumerate(messages) if m.role != "system"), len(messages))
        texts = [message.content for message in messages[:lead]] + [instructions] * bool(
            instructions
        )
        rest = [
            replace(m, role="user") if m.role == "system" and not template.shows_late_system else m
            for m in messages[lead:]
        ]
        first = Message("system" if template.shows_system else "user", "\n\n".join(texts))
        return [first] * bool(texts) + rest

    def _turn(self, message: Message) -> Turn:
        template, content, reasoning = self._template, message.content, message.reasoning
        turn: Turn = {"role": message.role, "content": content}
        if message.name:
            turn["name"] = message.name
        if message.role == "tool":
            turn["tool_call_id"] = self._id(message.call_id)
        if message.calls and not template.shows_calls:
            calls = [Call(self._defuse(c.name), self._arguments_text(c)) for c in message.calls]
            turn["content"] += write_calls(self._format, calls)
        elif message.calls:
            turn["tool_calls"] = [self._call(call) for call in message.calls]
            if (
                reasoning
                and content
                and template.with_reasoning
                and not template.takes_thought_and_preamble
            ):
                turn["content"], reasoning = "", f"{reasoning}\n\n{content}"
        return (
            template.with_reasoning(turn, reasoning)
            if reasoning and template.with_reasoning
            else turn
        )

    def _call(self, call: PastCall) -> Turn:
        template = self._template
        as_text = not template.takes_dicts or (template.takes_strings and is_ours(call.id))
        arguments = self._arguments_text(call) if as_text else self._defuse(_parsed(call.arguments))
        function = {"name": self._defuse(call.name), "arguments": arguments}
        return {"id": self._id(call.id), "type": "function", "function": function}

    def _arguments_text(self, call: PastCall) -> str:
        """A call of ours goes back as the model spaced it, so that the prefix cache has it."""
        parsed = _parsed(call.arguments)
        safe = self._defuse(parsed)
        intact = is_ours(call.id) and safe == parsed and parsed and _BROKEN not in parsed
        return (
            call.arguments
            if intact and self._defuse(call.arguments) == call.arguments
            else as_json(safe)
        )

    def _id(self, call_id: str) -> str:
        return str(self._defuse(fitted(self._format, call_id)))


def _parsed(arguments: str) -> dict[str, Any]:
    try:
        value = json.loads(arguments.strip() or "{}")
        as_json(value).encode()  # an escape may have hidden a lone surrogate
    except (ValueError, RecursionError):
        value = arguments
    return value if isinstance(value, dict) else {} if value is None else {_BROKEN: arguments}


def _paired(messages: list[Message]) -> Iterator[Message]:
    """Gives every call an id, and every result its call's id and name. Results are put in their
    calls' order, which is all that many templates show of who answers whom.
    """
    calls: list[PastCall] = []
    for number, (is_result, run) in enumerate(groupby(messages, lambda m: m.role == "tool")):
        if is_result:
            places = {call.id: index for index, call in enumerate(calls)}
            if len(places) < len(calls):  # ids that repeat tell us nothing
                places = {}
            results = [(places.get(m.call_id, index), m) for index, m in enumerate(run)]
            for place, result in sorted(results, key=lambda pair: pair[0]):
                call = (
                    calls[place]
                    if place < len(calls)
                    else PastCall(f"call_{number}", result.name, "")
                )
                yield replace(result, call_id=result.call_id or call.id, name=call.name)
            continue
        for index, message in enumerate(run):
            ids = (f"call_{number}_{index}_{n}" for n in count())
            calls = [call._replace(id=call.id or next(ids)) for call in message.calls]
            yield replace(message, calls=tuple(calls))


def _one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    index = 0
    while index < len(messages):
        message, index = messages[index], index + 1
        if len(message.calls) < 2:
            yield message
            continue
        results: dict[str, list[Message]] = {}
        while index < len(messages) and messages[index].role == "tool":
            results.setdefault(messages[index].call_id, []).append(messages[index])
            index += 1
        for number, call in enumerate(message.calls):
            yield replace(Message("assistant") if number else message, calls=(call,))
            yield from results.pop(call.id, ())
        yield from (result for rest in results.values() for result in rest)


def _results_as_user(messages: list[Message]) -> Iterator[Message]:
    for is_result, run in groupby(messages, lambda message: message.role == "tool"):
        if is_result:
            results = [wording.describe_result(message.content) for message in run]
            yield Message("user", "\n".join([*results, wording.AFTER_RESULTS]))
        else:
            yield from run


def _merged_runs(messages: list[Message]) -> list[Message]:
    """For templates that insist that user and assistant take turns."""
    merged = []
    for (role, is_plain), group in groupby(messages, lambda m: (m.role, not m.calls)):
        run = list(group)
        if is_plain and role != "tool":
            run = [replace(run[-1], content="\n\n".join(message.content for message in run))]
        merged += run
    return merged
