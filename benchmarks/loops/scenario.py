"""A labelled kind of history. All of them are model-written and model-labelled."""

import json
from collections.abc import Callable
from typing import NamedTuple

from server.conversation import Message, PastCall


class Scenario(NamedTuple):
    name: str
    is_loop: bool
    request: str  # the last user message
    round: Callable  # its number -> (tool, arguments, result), or a list of those if parallel
    lengths: tuple  # each gives one history, of that many rounds


def history(scenario, length):
    messages = [Message("user", scenario.request)]
    for number in range(length):
        made = scenario.round(number)
        made = made if isinstance(made, list) else [made]
        calls = tuple(
            PastCall(f"c{number}_{i}", tool, _text(given))
            for i, (tool, given, _) in enumerate(made)
        )
        messages.append(Message("assistant", calls=calls))
        messages += [
            Message("tool", _text(own[2]), call_id=c.id) for c, own in zip(calls, made, strict=True)
        ]
    return messages


def _text(value):
    return value if isinstance(value, str) else json.dumps(value)
