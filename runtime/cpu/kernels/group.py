"""Sorts a batch's choices by expert, in one task."""

from typing import NamedTuple

from runtime.cpu.instructions import Address, Context
from runtime.cpu.machine import (
    INDEX,
    Pointer,
    kernel,
    pointer,
)
from runtime.cpu.views import View, count_rows, floats


class Arguments(NamedTuple):
    choices: View
    experts: int
    groups: Address  # how many experts have rows; then for each, its number, first row and rows
    sources: Address  # for each sorted row, its row in the batch
    places: Address  # for each choice, its sorted row


@kernel
def active_experts(groups: Address) -> int:
    return int(pointer(groups, INDEX)[0])


@kernel
def expert_rows(groups: Address, index: int) -> tuple[int, int, int]:
    own = pointer(groups, INDEX) + (1 + 3 * index)
    return own[0], own[1], own[2]


@kernel
def count_tasks(op: Arguments, context: Context) -> int:
    return 1


@kernel
def run_task(op: Arguments, context: Context, task: int, scratch: Pointer) -> None:
    rows, chosen = count_rows(op.choices, context), op.choices.width
    counts, groups = pointer(scratch, INDEX), pointer(op.groups, INDEX)
    for expert in range(op.experts):
        counts[expert] = 0
    for row in range(rows):
        for rank in range(chosen):
            counts[int(floats(op.choices, row)[rank])] += 1
    active = first = 0
    next_rows = counts  # Each count is replaced once it has been read.
    for expert in range(op.experts):
        count = counts[expert]
        if count:
            own = groups + (1 + 3 * active)
            own[0], own[1], own[2] = expert, first, count
            next_rows[expert] = first
            active, first = active + 1, first + count
    groups[0] = active
    for row in range(rows):
        for rank in range(chosen):
            expert = int(floats(op.choices, row)[rank])
            place = next_rows[expert]
            pointer(op.sources, INDEX)[place] = row
            pointer(op.places, INDEX)[row * chosen + rank] = place
            next_rows[expert] = place + 1
