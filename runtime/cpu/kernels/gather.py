"""Copies chosen rows: those that need logits, or each expert's."""

from typing import NamedTuple

from runtime.cpu.instructions import Address, Context
from runtime.cpu.machine import (
    INDEX,
    Pointer,
    kernel,
    pointer,
)
from runtime.cpu.target import LANES
from runtime.cpu.views import View, read, task_for_each_row, write


class Arguments(NamedTuple):
    source: View
    target: View
    rows: Address  # the source row of each target row; without it, the batch's outputs


count_tasks = task_for_each_row


@kernel
def run_task(op: Arguments, context: Context, row: int, scratch: Pointer) -> None:
    chosen = pointer(op.rows, INDEX)[row] if op.rows else context.batch.outputs[row]
    for at in range(0, op.target.width, LANES):
        write(op.target, row, at, read(op.source, chosen, at), op.target.width - at, False)
