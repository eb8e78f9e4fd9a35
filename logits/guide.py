"""Holds one reply to its grammar."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from cachetools import LRUCache
from llguidance import LLMatcher, LLParserLimits

from parsers.vocabulary import Vocabulary

CACHED_SOURCE = 6 << 20  # characters of the grammars that are kept compiled
LEAST_SOURCE = 16 << 10  # what a small grammar counts as
STACK_PER_RULE = 16 << 10  # Three times what llguidance was measured to use.
LIMITS = LLParserLimits(
    max_items_in_row=100_000,  # a row has items for each optional property, and for each tool
    step_max_items=2_000_000,
    initial_lexer_fuel=20_000_000,
    step_lexer_fuel=3_000_000,  # Each name that may come next takes about 1,000.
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
        self._compiled = LRUCache[str, tuple[LLMatcher, int]](CACHED_SOURCE, lambda kept: kept[1])
        self._lock = threading.Lock()

    def guide(self, source: str) -> "Guide":
        with self._lock:
            kept = self._compiled.get(source)
        matcher = kept[0] if kept else self._compile(source)
        with self._lock:
            self._compiled[source] = matcher, min(max(len(source), LEAST_SOURCE), CACHED_SOURCE)
            return Guide(self._vocabulary, matcher)

    def _compile(self, source: str) -> LLMatcher:
        """llguidance recurses from rule to rule on the native stack, where an overflow would kill
        the process. So it gets a stack with room for every rule at once.
        """
        build = partial(LLMatcher, self._tokenizer, source, log_level=0, limits=LIMITS)
        with ThreadPoolExecutor(1, "grammar") as thread:
            with self._lock:
                usual = threading.stack_size(STACK_PER_RULE * (512 + source.count("\n")))
                try:
                    compiled = thread.submit(build)
                finally:
                    threading.stack_size(usual)
            return _checked(compiled.result())


@dataclass
class Usage:
    """The time that one request's grammar has taken beyond the usual. Its choices share it."""

    slow_seconds: float = 0


class Guide:
    """Inside a call's strings a marker token is data, so there it counts as its own spelling."""

    def __init__(
        self, vocabulary: Vocabulary, matcher: LLMatcher, usage: Usage | None = None
    ) -> None:
        self.usage = usage or Usage()
        self._vocabulary = vocabulary
        self._matcher = matcher.deep_copy()
        self._steps: list[int] = []  # for each token accepted, how many the matcher was given
        self._masks: dict[bool, bytearray] = {}  # for the next token, by `in_call`
        self._forced: list[int] | None = None

    def sibling(self) -> "Guide":
        """For another choice of the same request. No token may have been accepted yet."""
        return Guide(self._vocabulary, self._matcher, self.usage)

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
        self._masks, self._forced = {}, None
        return True

    def take_back(self, count: int) -> None:
        given = sum(self._steps.pop() for _ in range(count))
        self._masks, self._forced = {}, None
        if given:
            self._matcher.rollback(given)

    def allowed(self, in_call: bool) -> bytearray:
        """A bit for each token, lowest first."""
        if in_call in self._masks:
            return self._masks[in_call]
        bits = bytearray(self._matcher.compute_bitmask())
        accepting = _checked(self._matcher).is_accepting()
        for token in self._vocabulary.spellings if in_call else ():
            bits[token // 8] |= bool(self._as_data(token)) << token % 8
        for token in self._vocabulary.ends:
            bits[token // 8] = bits[token // 8] & ~(1 << token % 8) | accepting << token % 8
        self._masks[in_call] = bits
        return bits

    def forced(self) -> list[int]:
        """The tokens that must come next, if there is no choice."""
        if self._forced is None:
            self._forced = self._matcher.compute_ff_tokens()
        return self._forced

    def _as_data(self, token: int) -> list[int]:
        spelling = self._vocabulary.spellings.get(token, [])
        return spelling if self._matcher.validate_tokens(spelling) == len(spelling) else []


def _checked(matcher: LLMatcher) -> LLMatcher:
    if matcher.is_error():
        reason = matcher.get_error().partition("\n")[0][:300]
        if "symbols.len() < u16::MAX" in reason:
            reason = "their grammar has more than 65,000 symbols"
        raise GrammarError(reason)
    return matcher
