"""Reads a token's column of a packed table, so that a tied head needs no second copy."""

from typing import NamedTuple

import numpy as np

from runtime.cpu.instructions import Address, Context
from runtime.cpu.machine import (
    Pointer,
    kernel,
    pointer,
)
from runtime.cpu.target import PANEL
from runtime.cpu.tiles import panel_offset
from runtime.cpu.vectors import (
    load_one,
)
from runtime.cpu.views import View, floats, task_for_each_row


class Arguments(NamedTuple):
    table: Address
    depth: int
    first: int  # of the token's values that are wanted
    scale: float
    target: View
    add: bool


count_tasks = task_for_each_row


@kernel
def run_task(op: Arguments, context: Context, row: int, scratch: Pointer) -> None:
    batch, target = context.batch, floats(op.target, row)
    token = batch.tokens[batch.outputs[row] if op.target.outputs_only else row]
    panel = pointer(op.table, context.stored) + token // PANEL * PANEL * op.depth
    for at in range(op.target.width):
        value = load_one(panel + panel_offset(op.first + at, token % PANEL, context.stored))
        target[at] = value * np.float32(op.scale) + (target[at] if op.add else np.float32(0))
