"""Runs a table of instructions on every core, with no return to Python between them.

Each thread owns a stretch of every instruction's tasks, which keeps its reads sequential. When it
has finished them it takes from the others' stretches, so a slow or late thread holds nobody up.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np
import torch
from numba import cfunc, from_dtype, njit, typeof, types

from runtime.cpu.arena import Arena, round_up
from runtime.cpu.compiling import VERSION, compile_cached
from runtime.cpu.instructions import Context, Instruction, record_type
from runtime.cpu.machine import (
    FLOAT,
    INDEX,
    OPTIONS,
    Pointer,
    atomic_add,
    atomic_read,
    call_address,
    pointer,
    set_once,
    yield_core,
)

COUNTER_STRIDE = 8  # one counter a cache line
SPINS_BEFORE_YIELDING = 20_000


@cache
def _entry_point(kernel: ModuleType, record: np.dtype, context_type: Any) -> Any:
    """Each kernel is compiled by itself, so that a model waits only for those that it uses."""
    version = VERSION

    def run_instruction(
        op: Any, context: Context, thread: int, counters: Pointer, scratch: Pointer
    ) -> None:
        """`counters` holds the tasks taken from each thread's stretch, then the tasks finished."""
        _ = version
        threads, mine = context.threads, 0
        finished = counters + threads * COUNTER_STRIDE
        # The first thread's count holds. A late one may count routes that have been overwritten.
        tasks = set_once(finished + 1, kernel.count_tasks(op, context) + 1) - 1
        for turn in range(threads):
            owner = (thread + turn) % threads
            start, end = tasks * owner // threads, tasks * (owner + 1) // threads
            taken = counters + owner * COUNTER_STRIDE
            while start + atomic_read(taken) < end:
                task = start + atomic_add(taken, 1)
                if task < end:
                    kernel.run_task(op, context, task, scratch)
                    mine += 1
        atomic_add(finished, mine)
        spins = 0
        while atomic_read(finished) < tasks:
            spins += 1
            if spins > SPINS_BEFORE_YIELDING:  # The thread that we wait for may need this core.
                yield_core()

    signature = types.void(
        from_dtype(record),
        context_type,
        types.int64,
        types.CPointer(types.int64),
        types.CPointer(types.float32),
    )
    return compile_cached(cfunc, run_instruction, signature, kernel.__name__, **OPTIONS)


@cache
def _worker(context_type: Any) -> Any:
    version = VERSION

    def work(
        table: np.ndarray, context: Context, thread: int, counters: np.ndarray, scratch: int
    ) -> None:
        _ = version
        for index in range(len(table)):
            own = pointer(counters[index].ctypes.data, INDEX)
            arguments = pointer(table[index, 1], INDEX)
            call_address(
                table[index, 0], (arguments, context, thread, own, pointer(scratch, FLOAT))
            )

    table = types.int64[:, ::1]
    signature = types.void(table, context_type, types.int64, table, types.int64)
    return compile_cached(njit, work, signature, "work", nogil=True)


class Program:
    def __init__(self, instructions: Sequence[Instruction], context: Context) -> None:
        """It runs with any context of the same types as this one."""
        context_type = typeof(context)
        self.work = _worker(context_type)
        self._records = [np.array(op, record_type(op)) for _, op in instructions]
        entries = [
            _entry_point(kernel, record.dtype, context_type).address
            for (kernel, _), record in zip(instructions, self._records, strict=True)
        ]
        self.table = np.column_stack([entries, [record.ctypes.data for record in self._records]])


class Workers:
    """Threads that sleep between passes."""

    def __init__(self, count: int, arena: Arena, scratch_size: int) -> None:
        self.count = count
        self._arena = arena  # A late thread may read from it after the model has been dropped.
        scratch = arena.zeros(count, round_up(scratch_size, 1024), dtype=torch.float32)
        self._scratch = [row.data_ptr() for row in scratch]
        self._pool = ThreadPoolExecutor(self.count, "kernels")

    def run(self, program: Program, context: Context) -> None:
        counters = np.zeros((len(program.table), (self.count + 1) * COUNTER_STRIDE), np.int64)

        def work(thread: int) -> None:
            program.work(program.table, context, thread, counters, self._scratch[thread])

        for thread in range(1, self.count):
            self._pool.submit(work, thread)
        work(0)  # This returns when every task is done, so there is no need to wait for the others.
