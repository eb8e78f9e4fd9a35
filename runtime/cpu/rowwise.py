"""Kernels whose task is one row."""

import numpy as np

from runtime.cpu.instructions import Context, Instruction
from runtime.cpu.machine import BFLOAT, FLOAT, SHORT, Pointer, kernel, pointer
from runtime.cpu.target import LANES, PANEL
from runtime.cpu.tiles import panel_offset
from runtime.cpu.vectors import (
    lane_maximum,
    lane_sum,
    load,
    load_one,
    maximum,
    multiply_add,
    splat,
    store,
    store_one,
)


@kernel
def embed(op: Instruction, context: Context, row: int) -> None:
    """Reads a column of the packed table, so that a tied head needs no second copy."""
    token = context.batch.tokens[row]
    panel = pointer(op.weight, context.stored) + token // PANEL * PANEL * op.depth
    target = pointer(op.target, FLOAT) + row * op.target_stride
    for step in range(op.width):
        target[step] = load_one(panel + panel_offset(step, token % PANEL, context.stored))


@kernel
def normalise(source: Pointer, weight: Pointer, target: Pointer, width: int, eps: float) -> None:
    whole = width - width % LANES
    squares = splat(0.0)
    for at in range(0, whole, LANES):
        squares = multiply_add(load(source + at), load(source + at), squares)
    total = lane_sum(squares)
    for at in range(whole, width):
        total += source[at] * source[at]
    scale = np.float32(1 / np.sqrt(total / width + eps))
    for at in range(0, whole, LANES):
        store(target + at, load(source + at) * splat(scale) * load(weight + at))
    for at in range(whole, width):
        store_one(target + at, source[at] * scale * weight[at])


@kernel
def norm(op: Instruction, context: Context, row: int) -> None:
    source = pointer(op.source, FLOAT) + row * op.source_stride
    target = pointer(op.target, context.operand) + row * op.target_stride
    normalise(source, pointer(op.weight, FLOAT), target, op.width, op.epsilon)


@kernel
def keep(op: Instruction, context: Context, row: int) -> None:
    """Copies a row of any type: its sizes are given in 16-bit units."""
    source = pointer(op.source, BFLOAT) + context.batch.outputs[row] * op.source_stride
    target = pointer(op.target, BFLOAT) + row * op.target_stride
    for at in range(op.width):
        target[at] = source[at]


@kernel
def quantize(op: Instruction, context: Context, row: int) -> None:
    """Rounds a row to int16, as finely as it can be without overflowing a product's int32 sums."""
    source = pointer(op.source, context.operand) + row * op.source_stride
    target = pointer(op.target, SHORT) + row * op.target_stride
    largest = total = splat(0.0)
    for at in range(0, op.depth, LANES):  # buffers are padded with zeros
        size = maximum(load(source + at), splat(0.0) - load(source + at))
        largest, total = maximum(largest, size), total + size
    most_total = 2**31 // 128 - op.depth
    scale = max(lane_sum(total) / most_total, lane_maximum(largest) / 32766, 1e-30)
    pointer(op.row_scales, FLOAT)[row] = scale + 0 * lane_sum(total)  # a NaN must not be lost
    for at in range(0, op.depth, LANES):
        store(target + at, load(source + at) * splat(1 / scale))
