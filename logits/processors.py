"""Logits processors. Each changes a batch of rows in place; row i belongs to generations[i]."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch
from torch import Tensor

from logits.device import upload
from logits.generation import Generation
from parsers.transitions import Phase

Processor = Callable[[Tensor, Sequence[Generation]], None]


@contextmanager
def isolated(generation: Generation) -> Iterator[None]:
    """A fault in here fails this reply and no other."""
    try:
        yield
    except Exception as error:
        generation.error = error


def add_to(logits: Tensor, changes: Iterable[tuple[int, int, float]]) -> None:
    """Applies (row, token, amount) changes, all in one operation."""
    if columns := list(zip(*changes, strict=True)):
        rows, tokens = upload(columns[:2], logits)
        logits.index_put_((rows, tokens), upload(columns[2], logits, logits.dtype), accumulate=True)


def repetition_penalty(logits: Tensor, generations: Sequence[Generation]) -> None:
    for row, generation in enumerate(generations):
        if (penalty := generation.sampling.repetition_penalty) != 1:
            written = np.fromiter(generation.counts, np.int64)
            seen = upload(np.concatenate([generation.prompt_vocabulary, written]), logits)
            values = logits[row, seen]
            logits[row, seen] = torch.where(values > 0, values / penalty, values * penalty)


def count_penalties(logits: Tensor, generations: Sequence[Generation]) -> None:
    changes = (
        (row, token, -sampling.presence_penalty - sampling.frequency_penalty * count)
        for row, generation in enumerate(generations)
        if (sampling := generation.sampling).presence_penalty or sampling.frequency_penalty
        for token, count in generation.counts.items()
    )
    add_to(logits, changes)


def logit_bias(logits: Tensor, generations: Sequence[Generation]) -> None:
    biases = (generation.sampling.logit_bias for generation in generations)
    add_to(logits, ((row, *item) for row, bias in enumerate(biases) for item in bias.items()))


def no_early_end(logits: Tensor, generations: Sequence[Generation]) -> None:
    changes = (
        (row, token, -math.inf)
        for row, generation in enumerate(generations)
        if len(generation.tokens) < generation.sampling.min_tokens
        or generation.steering.owes_answer
        for token in generation.vocabulary.ends
    )
    add_to(logits, changes)


def guard_markers(logits: Tensor, generations: Sequence[Generation]) -> None:
    """The thinking mask and the bias against tool loops."""
    changes: list[tuple[int, int, float]] = []
    watched = []
    for row, generation in enumerate(generations):
        steering = generation.steering
        changes += ((row, *item) for item in steering.guards.retried(len(generation.tokens)))
        for token, guard in steering.guards.single(generation.phase):
            if guard.enforced:
                changes.append((row, token, guard.bias))
            if guard.report and guard.report[0] not in steering.interventions:
                watched.append((row, token, guard.report))
    if watched:  # a mask is worth reporting only where the model wanted the token
        rows, tokens, reports = zip(*watched, strict=True)
        wanted = logits[rows, tokens] >= logits.amax(dim=-1)[list(rows)]
        for row, report, is_wanted in zip(rows, reports, wanted.tolist(), strict=True):
            if is_wanted:
                generations[row].steering.report(*report)
    add_to(logits, changes)


@cache
def _biases_by_byte(device: torch.device) -> Tensor:
    """For each byte of a mask, what to add to its eight logits."""
    bits = torch.arange(256)[:, None] >> torch.arange(8) & 1
    return bits.float().log().to(device)


def grammar_mask(logits: Tensor, generations: Sequence[Generation], rows: Sequence[int]) -> None:
    table = _biases_by_byte(logits.device)
    for row in rows:
        with isolated(generation := generations[row]):
            assert generation.guide
            bits = np.frombuffer(generation.guide.allowed(generation.phase is Phase.CALL), np.uint8)
            biases = table.index_select(0, upload(bits, logits, torch.int32))
            logits[row].add_(biases.view(-1)[: logits.shape[1]])


def mask_structure(logits: Tensor, generations: Sequence[Generation]) -> None:
    """top_k and top_p must see only what the grammar allows. Other rows are checked afterwards
    (see `choose`): free text; a greedy row, unless a GPU's pass hides the mask's cost; and forced
    text, where a mask would allow only one way to cut it into tokens.
    """
    rows = [
        row
        for row, g in enumerate(generations)
        if g.guide and not (g.sampling.greedy and logits.is_cpu)
        if g.phase is Phase.CALL or (g.phase is not Phase.THINKING and not g.free_text)
        if not g.guide.forced()
    ]
    if rows:
        grammar_mask(logits, generations, rows)


CHAIN: tuple[Processor, ...] = (
    repetition_penalty,
    count_penalties,
    logit_bias,
    no_early_end,
    mask_structure,
    guard_markers,  # last, because it may wait for the device
)
