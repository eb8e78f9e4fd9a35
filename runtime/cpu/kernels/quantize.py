"""Rounds a row to bytes for a packed product, as finely as each strip allows. The target is
[strips, rows] of the records that `packed_product` describes.
"""

from typing import NamedTuple

import numpy as np

from runtime.cpu.bytewise import LARGEST_INPUT, LARGEST_MULTIPLIER, MULTIPLIER_IS_PAIR
from runtime.cpu.instructions import Context
from runtime.cpu.machine import BYTE, FLOAT, WORD, Pointer, kernel, pointer
from runtime.cpu.packed_product import GROUP_SUMS, INPUT_BYTES, MULTIPLIER, ROW_SCALE
from runtime.cpu.target import LANES
from runtime.cpu.vectors import (
    Vector,
    first_lanes,
    lane_maximum,
    lane_sum,
    maximum,
    multiply_add,
    nearest,
    splat,
    store,
    swap_neighbours,
)
from runtime.cpu.views import View, count_rows, read, task_for_each_row
from runtime.weights.packed import STRIP

WIDEST = 1 << 20  # inputs
SCRATCH_SIZE = 2 * WIDEST // STRIP


class Arguments(NamedTuple):
    target: View  # First, or Numba would take other kernels' arguments for a subtype of these.
    source: View
    group: int  # half a strip, or a whole one
    limits_pairs: bool


count_tasks = task_for_each_row


@kernel
def _inputs(source: View, row: int, at: int) -> Vector:
    return first_lanes(source.width - at, read(source, row, at), splat(0.0))


@kernel
def _magnitude(x: Vector) -> Vector:
    return maximum(x, splat(0.0) - x)


@kernel
def _measure(op: Arguments, row: int, magnitudes: Pointer) -> float:
    """Writes each strip's largest magnitude. Returns the row's, or NaN unless it is all finite."""
    # A maximum loses a NaN, so inputs times zero are summed too: that is 0 only if all are finite.
    largest, nans = splat(1e-20), splat(0.0)
    for start in range(0, op.source.width, STRIP):
        own = splat(1e-20)
        for at in range(0, STRIP, LANES):
            x = _inputs(op.source, row, start + at)
            own, nans = maximum(_magnitude(x), own), multiply_add(x, splat(0.0), nans)
            if op.limits_pairs:
                own = maximum(_magnitude(x + swap_neighbours(x)), own)
        magnitudes[start // STRIP], largest = lane_maximum(own), maximum(own, largest)
    return lane_maximum(largest) + lane_sum(nans)


@kernel
def run_task(op: Arguments, context: Context, row: int, scratch: Pointer) -> None:
    record = pointer(op.target.address, BYTE) + row * INPUT_BYTES
    stride = count_rows(op.source, context) * INPUT_BYTES
    strips = (op.source.width + STRIP - 1) // STRIP
    multipliers, factors = scratch, scratch + strips
    unit = _measure(op, row, multipliers) / np.float32(LARGEST_MULTIPLIER)
    # Divisions are slow, so they have a loop of their own in which they can overlap.
    for strip in range(strips):
        multipliers[strip] = max(np.ceil(multipliers[strip] / unit), np.float32(1))
        factors[strip] = np.float32(LARGEST_INPUT) / (multipliers[strip] * unit)
    for strip in range(strips):
        start, multiplier, factor = strip * STRIP, multipliers[strip], splat(factors[strip])
        if MULTIPLIER_IS_PAIR:
            pointer(record + MULTIPLIER, WORD)[0] = np.int32(multiplier) * 0x10001
        else:
            pointer(record + MULTIPLIER, FLOAT)[0] = multiplier
        pointer(record + ROW_SCALE, FLOAT)[0] = unit * np.float32(1 / LARGEST_INPUT)
        for first in range(0, STRIP, op.group):
            total = splat(0.0)
            for at in range(first, first + op.group, LANES):
                codes = nearest(_inputs(op.source, row, start + at) * factor)
                store(record + at, codes)
                total = total + codes
            pointer(record + GROUP_SUMS, FLOAT)[int(first > 0)] = lane_sum(total) * multiplier
        record = record + stride
