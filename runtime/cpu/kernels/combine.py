"""Adds up a row's experts' results, in an order that does not depend on the batch."""

from typing import NamedTuple

from runtime.cpu.instructions import Address, Context
from runtime.cpu.machine import (
    INDEX,
    Pointer,
    kernel,
    pointer,
)
from runtime.cpu.target import LANES
from runtime.cpu.vectors import (
    load,
    multiply_add,
    splat,
)
from runtime.cpu.views import View, floats, task_for_each_row, write


class Arguments(NamedTuple):
    source: View
    weights: View
    places: Address
    target: View
    add: bool


count_tasks = task_for_each_row


@kernel
def run_task(op: Arguments, context: Context, row: int, scratch: Pointer) -> None:
    chosen, weights = op.weights.width, floats(op.weights, row)
    places = pointer(op.places, INDEX) + row * chosen
    for at in range(0, op.target.width, LANES):
        total = splat(0.0)
        for rank in range(chosen):
            result = load(floats(op.source, places[rank]) + at)
            total = multiply_add(result, splat(weights[rank]), total)
        write(op.target, row, at, total, op.target.width - at, op.add)
