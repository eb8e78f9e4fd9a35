"""Runs a table of instructions on every core, with no return to Python between them.

Each thread owns a stretch of every instruction's tasks, which keeps its reads sequential. When it
has finished them it takes from the others' stretches, so a slow or late thread holds nobody up.
"""

import hashlib
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numba import njit, typeof

from runtime.batch import PAGE_SIZE
from runtime.cpu import attention, linear, rowwise, store, target
from runtime.cpu.instructions import Code, Context, Instruction
from runtime.cpu.machine import (
    FLOAT,
    Pointer,
    atomic_add,
    atomic_read,
    kernel,
    pointer,
    yield_core,
)
from runtime.errors import one_line

log = logging.getLogger("reins")

COUNTER_STRIDE = 8  # one counter a cache line
SPINS_BEFORE_YIELDING = 20_000


@kernel
def _count_tasks(op: Instruction, context: Context, rows: int) -> int:
    if op.code == Code.ATTEND:
        return int(attention.count_tasks(op, context))
    if rows and op.code in (Code.LINEAR, Code.GATED):
        return int(linear.count_tasks(op))
    return rows


@kernel
def _run_task(op: Instruction, context: Context, rows: int, task: int, scratch: Pointer) -> None:
    if op.code == Code.LINEAR:
        linear.linear(op, context, rows, task, scratch)
    elif op.code == Code.GATED:
        linear.gated(op, context, rows, task, scratch)
    elif op.code == Code.ATTEND:
        attention.attend(op, context, task, scratch)
    elif op.code == Code.ROTATE:
        store.rotate_and_store(op, context, task)
    elif op.code == Code.NORM:
        rowwise.norm(op, context, task)
    elif op.code == Code.QUANTIZE:
        rowwise.quantize(op, context, task)
    elif op.code == Code.EMBED:
        rowwise.embed(op, context, task)
    else:
        rowwise.keep(op, context, task)


@kernel
def _run_instruction(
    op: Instruction, context: Context, thread: int, counters: Pointer, scratch: Pointer
) -> None:
    """`counters` holds the tasks taken from each thread's stretch, then the tasks finished."""
    threads = context.threads
    rows = len(context.batch.outputs) if op.outputs_only else context.rows
    tasks, finished = _count_tasks(op, context, rows), counters + threads * COUNTER_STRIDE
    mine = 0
    for turn in range(threads):
        owner = (thread + turn) % threads
        start, end = tasks * owner // threads, tasks * (owner + 1) // threads
        taken = counters + owner * COUNTER_STRIDE
        while start + atomic_read(taken) < end:
            task = start + atomic_add(taken, 1)
            if task < end:
                _run_task(op, context, rows, task, scratch)
                mine += 1
    atomic_add(finished, mine)
    spins = 0
    while atomic_read(finished) < tasks:
        spins += 1
        if spins > SPINS_BEFORE_YIELDING:  # the thread that we wait for may need this core
            yield_core()


def _worker() -> Any:
    # Numba's cache notices changes to a function's own file and closure, not to what it calls.
    sources = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
    version = (
        f"{hashlib.sha256(sources).hexdigest()} {PAGE_SIZE} {target.LANES} {target.INTEGER_PAIRS}"
    )

    def work(
        program: np.ndarray, context: Context, thread: int, counters: np.ndarray, scratch: int
    ) -> int:
        for index in range(len(program)):
            own = pointer(counters[index].ctypes.data, counters[0, 0])
            _run_instruction(program[index], context, thread, own, pointer(scratch, FLOAT))
        return len(version)

    return work


@cache
def _compiled(signature: tuple[Any, ...]) -> Any:
    """Numba's cache only saves time, so it may be unwritable or damaged."""
    try:
        work = njit(nogil=True, cache=True)(_worker())
        work.compile(signature)
        return work
    except Exception as error:  # Reading a damaged pickle may raise anything.
        log.warning(
            "Numba's cache cannot be used (%s), so the kernels compile now.", one_line(error)
        )
    with suppress(Exception):
        # This empties the cache's index, so that the next start writes a sound one.
        njit(cache=True)(_worker()).recompile()
    return njit(nogil=True)(_worker())


class Workers:
    """Threads that sleep between passes."""

    def __init__(self, scratch: np.ndarray) -> None:
        """`scratch` has a row for each thread."""
        self.count = len(scratch)
        self._scratch = [row.ctypes.data for row in scratch]
        self._pool = ThreadPoolExecutor(self.count, "kernels")
        self._work: Any = None

    def run(self, program: np.ndarray, context: Context) -> None:
        counters = np.zeros((len(program), (context.threads + 1) * COUNTER_STRIDE), np.int64)
        if not self._work:
            self._work = _compiled(tuple(map(typeof, (program, context, 0, counters, 0))))
        work = self._work
        for thread in range(1, self.count):
            self._pool.submit(work, program, context, thread, counters, self._scratch[thread])
        # This returns when every task is done, so there is no need to wait for the others.
        work(program, context, 0, counters, self._scratch[0])
