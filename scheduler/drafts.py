"""Drafts: likely next tokens, computed ahead in the same step and kept only if they are sampled."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

from logits.generation import Generation
from scheduler.costs import StepCosts
from scheduler.messages import Request
from scheduler.suffixes import LONGEST_MATCH, Match, Replies, as_text, longest_match

LONGEST_DRAFT = 24
HOPELESS = 0.08
CERTAIN = 1.0
PRIOR_WEIGHT = 6  # how many of a reply's own guesses it takes to outweigh everyone else's
MEMORY = 0.995
# A row given to a draft while prompts wait is taken from them, so it had better be right.
WORTH_A_PROMPT_ROW = 0.85

Key = TypeVar("Key")


class Guess(NamedTuple):
    token: int
    chance: float  # that it and all before it are right


class Tally:
    """How often guesses were right, by the length of the match that they came from."""

    def __init__(self) -> None:
        self._counts: dict[int, tuple[float, float]] = defaultdict(lambda: (0, 0))

    def add(self, length: int, hit: bool) -> None:
        hits, tries = self._counts[_bucket(length)]
        self._counts[_bucket(length)] = hits * MEMORY + hit, tries * MEMORY + 1

    def chance(self, length: int, prior: float) -> float:
        hits, tries = self._counts[_bucket(length)]
        return (hits + PRIOR_WEIGHT * prior) / (tries + PRIOR_WEIGHT)


def _bucket(length: int) -> int:
    return length if length < 4 else min(length, LONGEST_MATCH).bit_length() + 1


class Drafter:
    """Drafts for one reply. Every guess is scored, drafted or not, so learning costs no rows."""

    def __init__(self, request: Request, generation: Generation, replies: Replies, common: Tally):
        self._generation = generation
        self._tenant = request.tenant
        self._replies = replies
        self._common = common
        self._own = Tally()
        # These are search indexes of the generation's tokens. A reply's text starts with the end of
        # its prompt, so that its first token has something to match.
        self._prompt = as_text(request.prompt)
        self._lead = self._written = self._prompt[-4:]
        self._prediction = self._lead + as_text(request.prediction) if request.prediction else ""
        self._match: Match | None = None

    def observe(self, token: int) -> None:
        match, self._match = self._match, None
        if match and match.guess is not None:
            self._own.add(match.length, match.guess == token)
            self._common.add(match.length, match.guess == token)
            self._match = match.advanced() if match.guess == token else None
        self._written += chr(token)

    def reindex(self) -> None:
        """Call it after a rollback."""
        self._written, self._match = self._lead + as_text(self._generation.tokens), None

    def remember(self) -> None:
        self._replies.add(self._tenant, self._written)

    def search(self) -> None:
        """Looks for a match to draft from. Doing so a token late loses little."""
        # A short match may have been overtaken by a longer one elsewhere.
        if not self._match or self._match.guess is None or self._match.length < 8:
            self._match = self._search(self._written)

    def draft(self, limit: int) -> list[Guess]:
        generation, guide = self._generation, self._generation.guide
        if generation.steering.forced:
            return [Guess(token, CERTAIN) for token in generation.steering.forced][:limit]
        match, chance = self._match, CERTAIN
        guesses: list[Guess] = []
        forced: list[int] = []
        while len(guesses) < min(limit, LONGEST_DRAFT):
            forced = forced[1:] or (guide.forced() if guide else [])
            if forced:
                token = forced[0]
            elif match and match.guess is not None:
                token, chance = match.guess, chance * self._chance(match.length)
            else:
                break
            if chance < HOPELESS or token in generation.vocabulary.ends:
                break
            if guide and not guide.accept(token, in_call=False):
                break
            guesses.append(Guess(token, chance))
            if match and match.guess == token:
                match = match.advanced()
            else:
                match = self._search(
                    self._written[-LONGEST_MATCH:] + as_text([g.token for g in guesses])
                )
        if guide:
            guide.take_back(len(guesses))
        return guesses

    def _search(self, tail: str) -> Match | None:
        sources = self._prediction, self._written, self._prompt, self._replies.of(self._tenant)
        match = longest_match(tail[-LONGEST_MATCH:], sources)
        return (
            match._replace(restart=match.at) if match and match.source is self._written else match
        )

    def _chance(self, length: int) -> float:
        return self._own.chance(length, self._common.chance(length, prior=length / (length + 3)))


def worthwhile(
    drafts: Mapping[Key, tuple[int, list[Guess]]],
    costs: StepCosts,
    work: float,
    rows: int,
    busy: bool,
) -> dict[Key, list[int]]:
    """Takes guesses, likeliest first, while they raise the step's expected tokens a second.

    `drafts` gives each sequence's position and guesses; `work` is the step's without them.
    """
    chosen: dict[Key, list[int]] = {key: [] for key in drafts}
    candidates = [(guess, key, at) for key, (at, guesses) in drafts.items() for guess in guesses]
    candidates.sort(key=lambda candidate: -candidate[0].chance)  # stable, so drafts stay in order
    tokens = float(len(drafts))
    for (token, chance), key, position in candidates[:rows]:
        more = work + costs.work(position, 1, 1)
        pays = (tokens + chance) / costs.seconds(more) > tokens / costs.seconds(work)
        if chance < CERTAIN and not (chance > WORTH_A_PROMPT_ROW if busy else pays):
            break
        chosen[key].append(token)
        tokens, work = tokens + chance, more
    return chosen
