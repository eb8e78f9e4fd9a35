"""Rounds a row to bytes for a packed product, with a scale for each strip. The target is
[strips, rows] of the records that `packed_product` describes.
"""

from typing import NamedTuple

import numpy as np

from runtime.cpu.bytewise import LARGEST_INPUT
from runtime.cpu.instructions import Context
from runtime.cpu.machine import BYTE, FLOAT, Pointer, kernel, pointer
from runtime.cpu.packed_product import HALF_SUMS, INPUT_BYTES, SCALE, SUM
from runtime.cpu.target import LANES
from runtime.cpu.vectors import (
    Vector,
    first_lanes,
    lane_maximum,
    lane_sum,
    maximum,
    nearest,
    splat,
    store,
)
from runtime.cpu.views import View, count_rows, read, task_for_each_row
from runtime.weights.packed import STRIP


class Arguments(NamedTuple):
    target: View  # First, or Numba would take other kernels' arguments for a subtype of these.
    source: View


count_tasks = task_for_each_row


@kernel
def _inputs(source: View, row: int, at: int) -> Vector:
    return first_lanes(source.width - at, read(source, row, at), splat(0.0))


@kernel
def run_task(op: Arguments, context: Context, row: int, scratch: Pointer) -> None:
    record = pointer(op.target.address, BYTE) + row * INPUT_BYTES
    stride = count_rows(op.source, context) * INPUT_BYTES
    for start in range(0, op.source.width, STRIP):
        largest = splat(1e-30)
        for at in range(0, STRIP, LANES):
            x = _inputs(op.source, row, start + at)
            largest = maximum(maximum(x, splat(0.0) - x), largest)
        scale = lane_maximum(largest) * np.float32(1 / LARGEST_INPUT)
        first = second = splat(0.0)
        for at in range(0, STRIP, LANES):
            codes = nearest(_inputs(op.source, row, start + at) * splat(np.float32(1) / scale))
            store(record + at, codes)
            if at < STRIP // 2:
                first = first + codes
            else:
                second = second + codes
        halves = lane_sum(first) * scale, lane_sum(second) * scale
        total = halves[0] + halves[1]
        # The maximum loses a NaN, but the sum keeps it.
        pointer(record + SCALE, FLOAT)[0] = scale + np.float32(0) * total
        pointer(record + SUM, FLOAT)[0] = total
        pointer(record + HALF_SUMS, FLOAT)[0], pointer(record + HALF_SUMS, FLOAT)[1] = halves
        record = record + stride
