"""Chooses the next token of each reply in a batch."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from logits.device import take, upload
from logits.generation import Generation
from logits.processors import CHAIN, grammar_mask, isolated
from logits.sampler import NO_TOKEN, sample, uniform
from parsers.transitions import Phase

LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class Scores(NamedTuple):
    logprob: float
    best: list[tuple[int, float]]


def choose(raw: Tensor, rows: Sequence[int], generations: Sequence[Generation]) -> list[int]:
    """Each token has been given to its reply's grammar. A failure is in the reply's `error`."""
    try:
        logits = take(raw, rows)
        for processor in CHAIN:
            processor(logits, generations)
    except Exception as error:  # a processor takes the whole batch, so find whose row it failed on
        if len(rows) > 1:
            return [choose(raw, [r], [g])[0] for r, g in zip(rows, generations, strict=True)]
        generations[0].error = error
        return [NO_TOKEN]
    tokens = _sample(logits, generations, attempt=0)
    refused = []
    for row, generation in enumerate(generations):
        if generation.error:
            continue
        with isolated(generation):
            tokens[row] = _steer(generation, tokens[row])
            if _accept(generation, tokens[row]):
                continue
            if generation.guide and (forced := generation.guide.forced()):
                tokens[row] = _insist(generation, forced[0])
            else:
                refused.append(row)
    if refused:
        grammar_mask(logits, generations, refused)
        again = _sample(take(logits, refused), [generations[row] for row in refused], attempt=1)
        for row, token in zip(refused, again, strict=True):
            with isolated(generation := generations[row]):
                tokens[row] = NO_TOKEN if generation.error else _insist(generation, token)
    return tokens


def _sample(logits: Tensor, generations: Sequence[Generation], attempt: int) -> list[int]:
    draws = [0.0 if g.sampling.greedy else _draw(g, attempt) for g in generations]
    return sample(logits, [generation.sampling for generation in generations], draws)


def _draw(generation: Generation, attempt: int) -> float:
    position = len(generation.tokens)
    retries = (token for token, _ in generation.steering.guards.retried(position))
    return uniform(generation.sampling.seed, position, attempt, *retries)


def _steer(generation: Generation, token: int) -> int:
    steering = generation.steering
    if generation.phase is Phase.THINKING and not generation.decoder.mid_character:
        steering.check_thought(generation.tokens, token)
    return steering.forced.popleft() if steering.forced and token != NO_TOKEN else token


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
