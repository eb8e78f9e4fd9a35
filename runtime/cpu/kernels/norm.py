"""RMS normalisation."""

from typing import NamedTuple

import numpy as np

from runtime.cpu.instructions import Address, Context
from runtime.cpu.machine import (
    FLOAT,
    Pointer,
    kernel,
    pointer,
)
from runtime.cpu.target import LANES
from runtime.cpu.vectors import (
    first_lanes,
    lane_sum,
    load,
    multiply_add,
    splat,
)
from runtime.cpu.views import View, floats, task_for_each_row, write


class Arguments(NamedTuple):
    source: View
    target: View
    weight: Address
    size: int  # of each group of columns that is normalised by itself
    epsilon: float
    add: bool


count_tasks = task_for_each_row


@kernel
def sum_of_squares(source: Pointer, count: int) -> float:
    squares = splat(0.0)
    for at in range(0, count, LANES):
        x = first_lanes(count - at, load(source + at), splat(0.0))
        squares = multiply_add(x, x, squares)
    return lane_sum(squares)


@kernel
def run_task(op: Arguments, context: Context, row: int, scratch: Pointer) -> None:
    source, weight, size = floats(op.source, row), pointer(op.weight, FLOAT), op.size
    for start in range(0, op.source.width, size):
        scale = splat(1 / np.sqrt(sum_of_squares(source + start, size) / size + op.epsilon))
        for at in range(start, start + size, LANES):
            normed = load(source + at) * scale * load(weight + at)
            write(op.target, row, at, normed, start + size - at, op.add)
