"""Holds one reply to its grammar."""

import threading
from collections import OrderedDict

from llguidance import LLMatcher, LLParserLimits

from parsers.vocabulary import Vocabulary

CACHED_GRAMMARS = 64
LIMITS = LLParserLimits(
    max_items_in_row=20_000,  # a row has an item for each optional property, and for each tool
    step_max_items=500_000,
    step_lexer_fuel=1_000_000,  # The default runs out on the names of 300 tools.
    precompute_large_lexemes=False,
    verbose_errors=False,  # they would quote the reply
)


class GrammarError(Exception):
    """A grammar cannot be compiled, or has run out of the work that it is allowed."""


class Grammars:
    """Compiles grammars and remembers the recent ones. Safe to call from several threads."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._tokenizer = vocabulary.guidance
        self._compiled: OrderedDict[str, LLMatcher] = OrderedDict()
        self._lock = threading.Lock()

    def guide(self, source: str) -> "Guide":
        with self._lock:
            matcher = self._compiled.get(source)
        matcher = matcher or _checked(
            LLMatcher(self._tokenizer, source, log_level=0, limits=LIMITS)
        )
        with self._lock:
            self._compiled[source] = matcher
            self._compiled.move_to_end(source)
            if len(self._compiled) > CACHED_GRAMMARS:
                self._compiled.popitem(last=False)
            return Guide(self._vocabulary, matcher)


class Guide:
    """Inside a call's strings a marker token is data, so there it counts as its own spelling."""

    def __init__(self, vocabulary: Vocabulary, matcher: LLMatcher) -> None:
        self._vocabulary = vocabulary
        self._matcher = matcher.deep_copy()
        self._steps: list[int] = []  # for each token accepted, how many the matcher was given

    @property
    def complete(self) -> bool:
        """Nothing more can be written."""
        return _checked(self._matcher).is_stopped()

    def accept(self, token: int, in_call: bool) -> bool:
        """Takes the token if the grammar allows it."""
        matcher = self._matcher
        given: list[int] = []
        if token in self._vocabulary.ends:
            if not matcher.is_accepting():
                return False
        elif not matcher.try_consume_tokens(given := [token]):
            if not in_call or not (given := self._as_data(token)):
                _checked(matcher)
                return False
            matcher.consume_tokens(given)
        self._steps.append(len(given))
        return True

    def take_back(self, count: int) -> None:
        given = sum(self._steps.pop() for _ in range(count))
        if given:
            self._matcher.rollback(given)

    def allowed(self, in_call: bool) -> bytearray:
        """A bit for each token, lowest first."""
        bits = bytearray(self._matcher.compute_bitmask())
        accepting = _checked(self._matcher).is_accepting()
        for token in self._vocabulary.spellings if in_call else ():
            bits[token // 8] |= bool(self._as_data(token)) << token % 8
        for token in self._vocabulary.ends:
            bits[token // 8] = bits[token // 8] & ~(1 << token % 8) | accepting << token % 8
        return bits

    def forced(self) -> list[int]:
        """The tokens that must come next, if there is no choice."""
        return self._matcher.compute_ff_tokens()

    def _as_data(self, token: int) -> list[int]:
        spelling = self._vocabulary.spellings.get(token, [])
        return spelling if self._matcher.validate_tokens(spelling) == len(spelling) else []


def _checked(matcher: LLMatcher) -> LLMatcher:
    if matcher.is_error():
        raise GrammarError(matcher.get_error().partition("\n")[0][:300])
    return matcher
