"""Reads a history for a tool loop: the same calls getting the same results, again and again."""

import json
import re
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Any

from server.conversation import Message
from server.results import REQUEST_KEY, is_waiting, same_result

LONGEST_CYCLE = 5
REPEATS = 3
WAITING_REPEATS = 10

_NUMBERS = {
    word: value
    for value, word in enumerate(
        "two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen "
        "sixteen seventeen eighteen nineteen twenty".split(),
        start=2,
    )
} | {"thirty": 30, "forty": 40, "fifty": 50, "dozen": 12, "hundred": 100}
_NUMBER = rf"([0-9]{{1,6}}|{'|'.join(_NUMBERS)})"
_COUNTED = re.compile(
    rf"\b{_NUMBER}\s?(?:[a-z-]+ ){{0,2}}?(?:times|[x×]|runs|rounds|attempts|tries|retries|repeats|"
    r"repetitions|iterations|copies|samples|readings|measurements|trials|pings|requests|calls|"
    rf"checks|polls|rolls|flips)\b|(?:\bx|×)\s?{_NUMBER}\b|"
    rf"\b{_NUMBER} (?:identical|consecutive|in a row)\b"
)
_OPEN_ENDED = re.compile(
    r"\b(keep \w+ing|repeatedly|over and over|again and again|continuously|poll|monitor|"
    r"(several|many|multiple|a few) times|every (\w+ )?(second|minute|hour)s?)\b"
)
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION = rf"(?:{_NUMBER}|an?)?\s?(s|sec|second|min|minute|h|hr|hour|day)s?\b"
_EVERY = re.compile(rf"\b(?:every|each|once an?|per) {_DURATION}")
_SPAN = re.compile(rf"\b(?:for|over|during) (?:the next |up to |about )?{_DURATION}")
_PAST = re.compile(r"\b(already|failed|tried|crashed|happened|told|asked|ago|yesterday|was|were)\b")
_PAUSE_TOOL = re.compile(r"(?<![a-z])(sleep|wait|poll)(?![a-z])")


class _Round:
    """One assistant turn's calls with their results. Their order does not matter."""

    def __init__(self, turn: Message, results: list[Message]) -> None:
        self._turn = turn
        self._results = results
        self.names = {call.name for call in turn.calls}

    @cached_property
    def outcomes(self) -> dict[tuple[str, str], str]:
        by_id = {result.call_id: result.content for result in self._results}
        if len(by_id) < len(self._results) or not by_id.keys() & {
            c.id for c in self._turn.calls
        } - {""}:
            texts = [result.content for result in self._results] + [""] * len(self._turn.calls)
        else:
            texts = [by_id.get(call.id, "") for call in self._turn.calls]
        calls = ((call.name, _canonical(call.arguments)) for call in self._turn.calls)
        return dict(zip(calls, texts, strict=False))

    def repeats(self, other: "_Round") -> bool:
        if self.names != other.names or self.outcomes.keys() != other.outcomes.keys():
            return False
        return all(same_result(text, other.outcomes[call]) for call, text in self.outcomes.items())

    def waits(self, polling_tools: Collection[str]) -> bool:
        return any(
            name in polling_tools
            or _PAUSE_TOOL.search(f"{name} {arguments[:24]}")
            or is_waiting(text)
            for (name, arguments), text in self.outcomes.items()
        )


def find_loop(messages: list[Message], polling_tools: Collection[str] = ()) -> str | None:
    """Why the history, since the last user message, ends in a loop. None if it does not."""
    start = next((i for i in reversed(range(len(messages))) if messages[i].role == "user"), -1)
    rounds = list(_rounds_backwards(messages[start + 1 :]))
    for period in range(1, min(LONGEST_CYCLE, len(rounds) // REPEATS) + 1):
        if not _cycles(rounds, period, REPEATS):
            continue
        needed = _asked_for(messages[start].content if start >= 0 else "")
        if any(round_.waits(polling_tools) for round_ in rounds[:period]):
            needed = max(needed, WAITING_REPEATS)
        if _cycles(rounds, period, needed):
            names = ", ".join(sorted(set().union(*(round_.names for round_ in rounds[:period]))))
            what = "The same round" if period == 1 else f"The same {period} rounds"
            return f"{what} of calls ({names[:200]}) had the same results {needed} times running."
    return None


def _rounds_backwards(messages: list[Message]) -> Iterator[_Round]:
    results: list[Message] = []
    for message in reversed(messages):
        if message.role == "tool":
            results.append(message)
        elif message.calls:
            yield _Round(message, results[::-1])
            results = []


def _cycles(rounds: list[_Round], period: int, times: int) -> bool:
    length = period * times
    return length <= len(rounds) and all(
        rounds[i].repeats(rounds[i - period]) for i in range(period, length)
    )


def _asked_for(request: str) -> int:
    """How many repeats make a loop, given what the user asked."""
    needed = REPEATS
    ends = request if len(request) < 4000 else f"{request[:2000]}\n{request[-2000:]}"
    for clause in re.split(r"[.!?;:,\n]\s", ends.lower().replace("thrice", "3 times")):
        if _PAST.search(clause):
            continue
        for found in _COUNTED.finditer(clause):
            count = next(filter(None, found.groups()))
            # A first try and that many retries are all wanted; the one after them is not.
            needed = max(needed, _number(count) + 1 + ("retr" in clause))
        if (span := _SPAN.search(clause)) and (every := _EVERY.search(clause)):
            needed = max(needed, _seconds(span) // max(_seconds(every), 1) + 2)
        if _OPEN_ENDED.search(clause):
            needed = max(needed, WAITING_REPEATS)
    return needed


def _number(word: str) -> int:
    return _NUMBERS.get(word) or int(word)


def _seconds(duration: re.Match[str]) -> int:
    return _number(duration[1] or "1") * _SECONDS[duration[2][0]]


def _canonical(arguments: str) -> str:
    try:
        value: Any = json.loads(arguments.strip() or "{}")
    except (ValueError, RecursionError):
        return arguments.strip()
    if isinstance(value, dict):
        value = {k: v for k, v in value.items() if v is not None and not REQUEST_KEY.fullmatch(k)}
    return json.dumps(value, sort_keys=True, separators=(",", ":"))
