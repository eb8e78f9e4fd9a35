"""Chooses the next token of each reply in a batch."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from torch import Tensor

from logits.device import take, upload
from logits.generation import Generation
from logits.processors import CHAIN, Selective, grammar_mask, isolated, needs_mask
from logits.rationing import Ration
from logits.sampler import sample, uniform
from logits.settings import NO_TOKEN
from parsers.transitions import Phase

LOWEST_LOGPROB = -9999.0  # JSON has no infinity

Place = tuple[Generation, int]  # a reply, and how far past its next token a row is


class Scores(NamedTuple):
    logprob: float
    best: list[tuple[int, float]]


class Chooser:
    """Chooses from one pass's logits in rounds: a token for each reply whose draft has held.

    Each round on a GPU would wait for a transfer. So there a draft's rows are all sampled with the
    first, as they are, and each result is used if no processor wants that row when its turn comes.
    """

    def __init__(self, raw: Tensor, look_ahead: bool, hurried: bool) -> None:
        self._raw = raw
        self._look_ahead = look_ahead
        self._ahead: dict[int, int] = {}  # row: token
        self._mask_time, self._check_time = Ration(hurried), Ration(hurried)

    def choose(self, rows: Sequence[range], generations: Sequence[Generation]) -> dict[int, int]:
        """`rows` has each reply's next row, and those of its draft. Returns tokens by their reply's
        index; each has been given to its grammar. A reply is left out if it has failed, and then
        its `error` says why, or if its grammar has to wait for a later step.
        """
        due = []
        for index in self._mask_time.turns(dict(enumerate(g.guide for g in generations))):
            with isolated(generation := generations[index]):
                if needs_mask(generation):
                    generation.mask()
                due.append(index)
        due.sort()
        proposed = self._proposals([rows[i] for i in due], [generations[i] for i in due])
        proposals = {i: t for i, t in zip(due, proposed, strict=True) if not generations[i].error}
        tokens, refused = {}, []
        for index in self._check_time.turns({i: generations[i].guide for i in proposals}):
            with isolated(generation := generations[index]):
                if (token := _checked(generation, proposals[index])) is not None:
                    tokens[index] = token
                else:
                    generation.mask()
                    refused.append(index)
        if refused:
            again = self._masked(
                [rows[i].start for i in refused], [generations[i] for i in refused]
            )
            for index, token in zip(refused, again, strict=True):
                with isolated(generation := generations[index]):
                    tokens[index] = _insist(generation, token)
        return tokens

    def _proposals(self, rows: Sequence[range], generations: Sequence[Generation]) -> list[int]:
        try:
            return self._propose(rows, generations)
        except Exception as error:  # a processor takes the whole batch, so find whose row it was
            if len(rows) > 1:
                pairs = zip(rows, generations, strict=True)
                return [self._proposals([own], [generation])[0] for own, generation in pairs]
            generations[0].error = error
            return [NO_TOKEN]

    def _propose(self, rows: Sequence[range], generations: Sequence[Generation]) -> list[int]:
        due: dict[int, Place] = {}
        later: dict[int, Place] = {}
        for own, generation in zip(rows, generations, strict=True):
            if own.start not in self._ahead or _is_processed(generation):
                due[own.start] = generation, 0
            if self._look_ahead and own.start not in self._ahead:
                later |= {row: (generation, row - own.start) for row in own[1:]}
        chosen: dict[int, int] = {}
        if wanted := due | later:
            logits = self._processed(list(wanted), [generation for generation, _ in due.values()])
            chosen = dict(zip(wanted, _sample(logits, wanted.values(), attempt=0), strict=True))
            self._ahead |= {row: chosen[row] for row in later}
        return [(chosen if own.start in due else self._ahead)[own.start] for own in rows]

    def _masked(self, rows: list[int], generations: list[Generation]) -> list[int]:
        logits = self._processed(rows, generations)
        grammar_mask(logits, dict(enumerate(generations)))
        return _sample(logits, [(generation, 0) for generation in generations], attempt=1)

    def _processed(self, rows: list[int], generations: list[Generation]) -> Tensor:
        """A copy of the rows. The first belong to `generations`, and go through the processors."""
        logits = take(self._raw, rows)
        own = logits[: len(generations)]
        for processor in CHAIN:
            processor(own, generations)
        return logits


def _is_processed(generation: Generation) -> bool:
    return any(not isinstance(p, Selective) or p.concerns(generation) for p in CHAIN)


def _sample(logits: Tensor, places: Collection[Place], attempt: int) -> list[int]:
    draws = [0.0 if g.sampling.greedy else _draw(g, ahead, attempt) for g, ahead in places]
    return sample(logits, [generation.sampling for generation, _ in places], draws)


def _draw(generation: Generation, ahead: int, attempt: int) -> float:
    position = len(generation.tokens) + ahead
    retries = generation.steering.guards.retried(position)
    return uniform(generation.sampling.seed, position, attempt, *retries)


def _checked(generation: Generation, proposal: int) -> int | None:
    """The token to take, or None if the row must be sampled again under its grammar's mask."""
    if _accept(generation, token := _steer(generation, proposal)):
        return token
    forced = generation.guide.forced() if generation.guide else []
    return _insist(generation, forced[0]) if forced else None


def _steer(generation: Generation, token: int) -> int:
    steering = generation.steering
    if (
        generation.phase is Phase.THINKING
        and not generation.decoder.mid_character
        and token != NO_TOKEN
    ):
        steering.check_thought(generation.tokens, generation.read, token)
    is_forced = steering.forced and steering.rewind is None and token != NO_TOKEN
    return steering.forced.popleft() if is_forced else token


def _accept(generation: Generation, token: int) -> bool:
    if token == NO_TOKEN:
        raise FloatingPointError("the model's logits hold NaN, or leave no token to choose")
    guide = generation.guide
    return guide is None or guide.accept(token, generation.phase is Phase.CALL)


def _insist(generation: Generation, token: int) -> int:
    if not _accept(generation, token):
        raise RuntimeError("the grammar refused a token that it had offered")
    return token


def score(logits: Tensor, tokens: Sequence[int], best: int) -> list[Scores]:
    """The model's own log-probabilities: of `tokens`, and of each row's `best` likeliest."""
    logprobs = logits.log_softmax(dim=-1).clamp_(min=LOWEST_LOGPROB)
    chosen = logprobs.gather(1, upload(tokens, logits)[:, None])[:, 0]
    values, ids = logprobs.topk(min(best, logits.shape[1]))
    rows = zip(chosen.tolist(), ids.tolist(), values.tolist(), strict=True)
    return [Scores(own, list(zip(*top, strict=True))) for own, *top in rows]
