"""Reads a token's column of a laid-out table, so that a tied head needs no second copy."""

from typing import NamedTuple

import numpy as np

from runtime.cpu.instructions import Address, Context
from runtime.cpu.machine import Pointer, address_of, call_address, kernel, pointer
from runtime.cpu.strips import BAND
from runtime.cpu.target import LANES, PANEL, TASK_COLUMNS
from runtime.cpu.tiles import panel_offset
from runtime.cpu.vectors import load_one
from runtime.cpu.views import View, floats, task_for_each_row
from runtime.weights.packed import STRIP

SCRATCH_SIZE = STRIP * LANES


class Arguments(NamedTuple):
    table: Address
    column_bytes: int
    band_stride: int  # see `strips`
    unpacking: Address  # the function that unpacks a strip, if the table is packed
    first: int  # of the token's values that are wanted
    scale: float
    target: View
    add: bool


count_tasks = task_for_each_row


@kernel
def _value(op: Arguments, context: Context, token: int, at: int, strip: Pointer) -> float:
    """Call it for ascending values, since it keeps the strip that it last unpacked."""
    if not op.unpacking:
        panel = pointer(op.table + token // PANEL * PANEL * op.column_bytes, context.stored)
        return load_one(panel + panel_offset(at, token % PANEL, context.stored))
    task, column, lane = token // TASK_COLUMNS, token % TASK_COLUMNS, token % LANES
    if at == op.first or at % STRIP == 0:
        band = op.table + column // BAND * op.band_stride + task * BAND * op.column_bytes
        call_address(op.unpacking, ((band, at // STRIP, column % BAND - lane, address_of(strip)),))
    return strip[at % STRIP * LANES + lane]


@kernel
def run_task(op: Arguments, context: Context, row: int, scratch: Pointer) -> None:
    batch, target = context.batch, floats(op.target, row)
    token = np.int64(batch.tokens[batch.outputs[row] if op.target.outputs_only else row])
    for at in range(op.target.width):
        value = _value(op, context, token, op.first + at, scratch)
        target[at] = value * np.float32(op.scale) + (target[at] if op.add else np.float32(0))
