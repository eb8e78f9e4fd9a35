"""Logits processors. Each changes a batch of rows in place; row i belongs to generations[i]."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding

from logits.device import upload
from logits.generation import Generation
from parsers.transitions import Phase

Processor = Callable[[Tensor, Sequence[Generation]], None]
Rows = dict[int, Generation]


@dataclass(frozen=True)
class Selective:
    """A processor that says which replies it changes, so that the others can be sampled ahead."""

    concerns: Callable[[Generation], object]
    change: Callable[[Tensor, Rows], None]

    def __call__(self, logits: Tensor, generations: Sequence[Generation]) -> None:
        if rows := {row: g for row, g in enumerate(generations) if self.concerns(g)}:
            self.change(logits, rows)


def only_for(concerns: Callable[[Generation], object]) -> partial[Selective]:
    return partial(Selective, concerns)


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


@only_for(lambda g: g.sampling.repetition_penalty != 1)
def repetition_penalty(logits: Tensor, rows: Rows) -> None:
    for row, generation in rows.items():
        written = np.fromiter(generation.counts, np.int64)
        seen = upload(np.concatenate([generation.prompt_vocabulary, written]), logits)
        values, penalty = logits[row, seen], generation.sampling.repetition_penalty
        logits[row, seen] = torch.where(values > 0, values / penalty, values * penalty)


@only_for(lambda g: g.sampling.presence_penalty or g.sampling.frequency_penalty)
def count_penalties(logits: Tensor, rows: Rows) -> None:
    changes = (
        (row, token, -g.sampling.presence_penalty - g.sampling.frequency_penalty * count)
        for row, g in rows.items()
        for token, count in g.counts.items()
    )
    add_to(logits, changes)


@only_for(lambda g: g.sampling.logit_bias)
def logit_bias(logits: Tensor, rows: Rows) -> None:
    changes = ((row, *item) for row, g in rows.items() for item in g.sampling.logit_bias.items())
    add_to(logits, changes)


@only_for(lambda g: len(g.tokens) < g.sampling.min_tokens or g.steering.owes_answer)
def no_early_end(logits: Tensor, rows: Rows) -> None:
    ends = ((row, (*g.vocabulary.ends, *g.sampling.stop_token_ids)) for row, g in rows.items())
    add_to(logits, ((row, end, -math.inf) for row, tokens in ends for end in tokens))


@only_for(lambda g: g.steering.bars_blanks)
def no_more_blanks(logits: Tensor, rows: Rows) -> None:
    add_to(logits, ((row, t, -math.inf) for row, g in rows.items() for t in g.vocabulary.blanks))


@only_for(lambda g: g.steering.guards.single(g.phase) or g.steering.guards.retried(len(g.tokens)))
def guard_markers(logits: Tensor, rows: Rows) -> None:
    """The thinking mask and the bias against tool loops."""
    changes: list[tuple[int, int, float]] = []
    watched = []
    for row, generation in rows.items():
        steering = generation.steering
        changes += (
            (row, *item) for item in steering.guards.retried(len(generation.tokens)).items()
        )
        for token, guard in steering.guards.single(generation.phase):
            if guard.enforced:
                changes.append((row, token, guard.bias))
            if guard.report and guard.report[0] not in steering.interventions:
                watched.append((row, token, guard.report))
    if watched:  # a mask is worth reporting only where the model wanted the token
        at, tokens = upload(list(zip(*watched, strict=True))[:2], logits)
        wanted = logits[at, tokens] >= logits.amax(dim=-1)[at]
        for (row, _, report), is_wanted in zip(watched, wanted.tolist(), strict=True):
            if is_wanted:
                rows[row].steering.report(*report)
    add_to(logits, changes)


@cache
def _biases_by_byte(device: torch.device) -> Tensor:
    """For each byte of a mask, what to add to its eight logits."""
    bits = torch.arange(256)[:, None] >> torch.arange(8) & 1
    return bits.float().log().to(device)


def grammar_mask(logits: Tensor, rows: Rows) -> None:
    size = logits.shape[1]
    masks = np.full((len(rows), -(-size // 8)), 255, np.uint8)
    for mask, generation in zip(masks, rows.values(), strict=True):
        with isolated(generation):
            mask[:] = np.frombuffer(generation.mask(), np.uint8, len(mask))
    biases = embedding(upload(masks, logits, torch.uint8).int(), _biases_by_byte(logits.device))
    logits.index_add_(0, upload(list(rows), logits), biases.flatten(1)[:, :size])


def needs_mask(generation: Generation) -> bool:
    """top_k and top_p must see only what the grammar allows. Other rows are checked afterwards
    (see `Chooser`): free text; a greedy row; and forced text, where a mask would allow only one way
    to cut it into tokens.
    """
    if not generation.guide or generation.sampling.greedy or generation.phase is Phase.THINKING:
        return False
    structured = generation.phase is Phase.CALL or not generation.free_text
    return structured and not generation.guide.forced()


CHAIN: tuple[Processor, ...] = (
    repetition_penalty,
    count_penalties,
    logit_bias,
    no_early_end,
    no_more_blanks,
    Selective(needs_mask, grammar_mask),
    guard_markers,  # last, because it may wait for the device
)
