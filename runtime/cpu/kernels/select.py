"""Copies a row's columns in another order."""

from typing import NamedTuple

from runtime.cpu.instructions import Address, Context
from runtime.cpu.machine import BFLOAT, INDEX, Pointer, kernel, pointer
from runtime.cpu.views import View, floats, task_for_each_row


class Arguments(NamedTuple):
    source: View
    target: View  # of the same type
    columns: Address


count_tasks = task_for_each_row


@kernel
def _copy(op: Arguments, source: Pointer, target: Pointer) -> None:
    columns = pointer(op.columns, INDEX)
    for at in range(op.target.width):
        target[at] = source[columns[at]]


@kernel
def run_task(op: Arguments, context: Context, row: int, scratch: Pointer) -> None:
    if op.source.narrow:
        source = pointer(op.source.address, BFLOAT) + row * op.source.stride
        _copy(op, source, pointer(op.target.address, BFLOAT) + row * op.target.stride)
    else:
        _copy(op, floats(op.source, row), floats(op.target, row))
