"""Kernels whose task is one row."""

import numpy as np

from runtime.cpu.instructions import Context, Instruction
from runtime.cpu.machine import BFLOAT, FLOAT, Pointer, kernel, pointer
from runtime.cpu.target import LANES, PANEL
from runtime.cpu.tiles import panel_offset
from runtime.cpu.vectors import lane_sum, load, load_one, multiply_add, splat, store, store_one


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
    normalise(source, pointer(op.weight, FLOAT), target, op.width, context.sizes.norm_epsilon)


@kernel
def keep(op: Instruction, context: Context, row: int) -> None:
    """Copies a row of any type: its sizes are given in 16-bit units."""
    source = pointer(op.source, BFLOAT) + context.batch.outputs[row] * op.source_stride
    target = pointer(op.target, BFLOAT) + row * op.target_stride
    for at in range(op.width):
        target[at] = source[at]
