"""The known turns that a template is given, and how to cut up what it makes of them."""

import re
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

USER, NEXT_USER, SYSTEM = "PROBE_USER", "PROBE_NEXT", "PROBE_SYSTEM"
THOUGHT, ANSWER, RESULT = "PROBE_THOUGHT", "PROBE_ANSWER", "PROBE_RESULT"
NAMES = "probe_one", "probe_two"
IDS = "probeid00", "probeid01"  # Mistral's templates take nine characters and no other number.
KEYS = "key_a", "key_b"
VALUES = "value_a", "value_b"
STRINGS: dict[str, Any] = dict(zip(KEYS, VALUES, strict=True))
TYPED: dict[str, Any] = {KEYS[0]: 7, KEYS[1]: {"key_c": [VALUES[1]]}}
MARKUP: dict[str, Any] = STRINGS | {KEYS[0]: f"{VALUES[0]}<"}

_NAMESPACE = r"(?:\]<\]\w+\[>\[)?"  # MiniMax puts a token of this shape before each tag.
_WORD = r"/?[A-Za-z][\w ]*"
_TAG_SHAPES = (
    r"<<[^<>\n]*>>",
    rf"{_NAMESPACE}<[^<>\n]*>",
    rf"\[\[{_WORD}\]\]",
    rf"\[{_WORD}\]",
    rf"(?:@@|%%|\$\$){_WORD}(?:@@|%%|\$\$)",
    r"[◁⟪⟨《〈【〔«‹][^\s▷⟫⟩》〉】〕»›]*[▷⟫⟩》〉】〕»›]",
)
TAG = f"(?:{'|'.join(_TAG_SHAPES)})"
# Two tags around one word, as in <|open|>think<|sep|>, act as one marker.
_UNIT = re.compile(rf"{TAG}(?:\w+{TAG})?|{_NAMESPACE}<[^<>\n]*|\{{\w+\}}|\s+|\w+|.", re.DOTALL)


@dataclass(frozen=True)
class Specimens:
    """Each is the text that follows the user's words. It is empty if the template refused."""

    prompt: str  # with thinking on
    thoughtless_prompt: str
    answer: str  # up to the next user's words
    thought_and_answer: str  # to the end
    thought_and_call: str  # This and the rest go up to the first result.
    answer_and_call: str
    call: str  # with STRINGS
    typed_call: str  # with TYPED
    markup_call: str  # with MARKUP
    two_calls: str  # to both NAMES, with STRINGS
    instructions: str  # what comes before the user's words
    handovers: str  # what comes between one speaker's words and the next one's
    takes_long_ids: bool


class UnderivableError(Exception):
    """A template writes calls in a way that no `Format` describes."""


def units(text: str) -> list[str]:
    """Tags, words, runs of whitespace and single characters. A marker is never cut in two."""
    return _UNIT.findall(text)


def is_marker(unit: str) -> bool:
    return bool(re.match(TAG, unit))


def markers_in(text: str) -> list[str]:
    return list(filter(is_marker, units(text)))


def common_prefix(a: str, b: str) -> str:
    return "".join(_common(units(a), units(b)))


def common_suffix(a: str, b: str) -> str:
    return "".join(reversed(_common(units(a)[::-1], units(b)[::-1])))


def _common(a: list[str], b: list[str]) -> list[str]:
    return [x for x, _ in takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False))]


def before(text: str, word: str) -> str:
    return text.partition(word)[0]


def after(text: str, word: str) -> str:
    return text.partition(word)[2]


def between(text: str, first: str, second: str) -> str:
    return before(after(text, first), second)


def leading_space(text: str) -> str:
    return text[: len(text) - len(text.lstrip())]


def trailing_space(text: str) -> str:
    return text[len(text.rstrip()) :]
