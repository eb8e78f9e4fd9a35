"""Rounds a row to int16, as finely as it can be without overflowing a product's int32 sums."""

from typing import NamedTuple

from runtime.cpu.instructions import Address, Context
from runtime.cpu.machine import (
    FLOAT,
    SHORT,
    Pointer,
    kernel,
    pointer,
)
from runtime.cpu.target import LANES
from runtime.cpu.vectors import (
    first_lanes,
    lane_maximum,
    lane_sum,
    maximum,
    splat,
    store,
)
from runtime.cpu.views import View, read, task_for_each_row


class Arguments(NamedTuple):
    source: View
    target: View  # It holds int16.
    row_scales: Address


count_tasks = task_for_each_row


@kernel
def run_task(op: Arguments, context: Context, row: int, scratch: Pointer) -> None:
    target, width = pointer(op.target.address, SHORT) + row * op.target.stride, op.source.width
    largest = total = splat(0.0)
    for at in range(0, width, LANES):
        x = first_lanes(width - at, read(op.source, row, at), splat(0.0))
        size = maximum(x, splat(0.0) - x)
        largest, total = maximum(largest, size), total + size
    most_total = 2**31 // 128 - width
    scale = max(lane_sum(total) / most_total, lane_maximum(largest) / 32766, 1e-30)
    pointer(op.row_scales, FLOAT)[row] = scale + 0 * lane_sum(total)  # A NaN must not be lost.
    for at in range(0, width, LANES):
        store(target + at, read(op.source, row, at) * splat(1 / scale))
