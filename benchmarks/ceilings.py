"""This CPU's limits, measured with the kernels' own tile: memory bandwidth and arithmetic.

python -m benchmarks.ceilings
"""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numba import njit

from runtime.cpu.arena import Arena
from runtime.cpu.machine import BFLOAT, FLOAT, pointer
from runtime.cpu.target import LANES, PAIRED_OPERANDS, PANEL, TILE_ROWS
from runtime.cpu.tiles import Grid, multiply, quarters
from runtime.cpu.vectors import lane_sum, load, splat
from runtime.resources import usable_cores

DEPTH = 256
KIND = BFLOAT if PAIRED_OPERANDS else FLOAT  # whichever needs no conversion


@njit(nogil=True)
def compute(address, repeats):
    """One tile, over and over, on data that stays in the first cache."""
    left, out = (
        Grid(pointer(address, KIND), DEPTH + 16),
        Grid(pointer(address + 65536, FLOAT), PANEL),
    )
    right = Grid(pointer(address + 16384, KIND), 0)
    for _ in range(repeats):
        multiply(left, TILE_ROWS, right, 1, DEPTH, out, False, quarters(right.start, 0))


@njit(nogil=True)
def read(address, count):
    """Four streams at once, since one does not keep the memory busy."""
    total, source, quarter = splat(0.0), pointer(address, FLOAT), count // 4
    for at in range(0, quarter, 2 * LANES):
        for stream in range(4):
            place = source + (stream * quarter + at)
            total = total + (load(place) + load(place + LANES))
    return lane_sum(total)


def seconds(job, memory, amount):
    times = []
    with ThreadPoolExecutor(len(memory)) as pool:
        for _ in range(8):
            started = time.perf_counter()
            list(pool.map(lambda own: job(own.data_ptr(), amount), memory))
            times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def bandwidth():
    """In bytes a second."""
    threads, arena = usable_cores(), Arena()
    memory = arena.zeros(threads, (1 << 28) // threads // 1024 * 1024, dtype=torch.float32).fill_(1)
    return memory.nbytes / seconds(read, memory, memory.shape[1])


def main():
    print(f"bandwidth  {bandwidth() / 1e9:.1f} GB/s")
    threads, arena, repeats = usable_cores(), Arena(), 200_000
    memory = arena.zeros(threads, 1 << 16, dtype=torch.float32).fill_(1)
    work = np.prod([2, threads, repeats, TILE_ROWS, PANEL, DEPTH])
    print(f"arithmetic {work / seconds(compute, memory, repeats) / 1e9:.0f} GFLOP/s")


if __name__ == "__main__":
    main()
