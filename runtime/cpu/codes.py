"""Rounds floats to integers that share one scale, as `int8_cache.encode` does."""

import numpy as np

from runtime.cpu.machine import Pointer, kernel
from runtime.cpu.target import LANES
from runtime.cpu.vectors import (
    first_lanes,
    lane_magnitude,
    larger_magnitude,
    load,
    nearest,
    splat,
    store,
)
from runtime.int8_cache import SMALLEST_MAGNITUDE

# The largest int16 codes of what multiplies an int8 cache.
LARGEST_QUERY = 2**14 - 1  # With more, the score of a head of 1,024 could overflow 32 bits.
LARGEST_WEIGHT = 2**15 - 1


@kernel
def encode(source: Pointer, count: int, largest_code: int, target: Pointer) -> np.float32:
    """Returns the scale, which is finite only if all the floats are. The codes may overwrite the
    floats, and up to a vector more is written.
    """
    whole, largest = count - count % LANES, splat(SMALLEST_MAGNITUDE)
    for at in range(0, whole, LANES):
        largest = larger_magnitude(largest, load(source + at))
    if whole < count:
        rest = first_lanes(count - whole, load(source + whole), largest)
        largest = larger_magnitude(largest, rest)
    scale: np.float32 = lane_magnitude(largest) / np.float32(largest_code)
    factor = splat(np.float32(1) / scale)
    for at in range(0, count, LANES):
        store(target + at, nearest(load(source + at) * factor))
    return scale
