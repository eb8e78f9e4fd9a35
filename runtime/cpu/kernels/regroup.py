"""Copies between heads that lie side by side in a row, and heads that each have a run of rows."""

from typing import NamedTuple

from runtime.cpu.instructions import Context
from runtime.cpu.machine import Pointer, kernel
from runtime.cpu.target import LANES
from runtime.cpu.views import View, count_rows, read, write


class Arguments(NamedTuple):
    wide: View  # [rows, heads * size]
    tall: View  # [heads * rows, size]
    to_tall: bool


@kernel
def count_tasks(op: Arguments, context: Context) -> int:
    return int(count_rows(op.wide, context))


@kernel
def run_task(op: Arguments, context: Context, row: int, scratch: Pointer) -> None:
    size = op.tall.width
    for head in range(op.tall.fanout):
        tall_row = head * count_rows(op.wide, context) + row
        for at in range(0, size, LANES):
            column = head * size + at
            if op.to_tall:
                write(op.tall, tall_row, at, read(op.wide, row, column), size - at, False)
            else:
                write(op.wide, row, column, read(op.tall, tall_row, at), size - at, False)
