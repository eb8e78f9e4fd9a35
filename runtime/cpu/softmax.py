"""Online softmax: attention that takes its keys a part at a time.

A query's state is `width` weighted sums of values, its top score so far, and the total of the
weights. Weights are 2 ** ((score - top) * scale).
"""

import numpy as np

from runtime.cpu.machine import Pointer, kernel
from runtime.cpu.target import LANES, PANEL
from runtime.cpu.vectors import (
    exp2,
    lane_maximum,
    lane_sum,
    load,
    maximum,
    multiply_add,
    splat,
    store,
)

LOWEST = np.float32(-1e30)
TOP, TOTAL = range(2)  # after the sums
STATE_EXTRA = LANES  # the room that a state has after its sums


@kernel
def clear_state(state: Pointer, width: int) -> None:
    for at in range(0, width, LANES):
        store(state + at, splat(0.0))
    state[width + TOP], state[width + TOTAL] = LOWEST, 0


@kernel
def _raise_top(state: Pointer, width: int, top: np.float32, scale: np.float32) -> None:
    if top > state[width + TOP]:
        decay = exp2(splat((state[width + TOP] - top) * scale))
        for at in range(0, width, LANES):
            store(state + at, load(state + at) * decay)
        state[width + TOP] = top
        state[width + TOTAL] *= lane_maximum(decay)


@kernel
def weigh_scores(
    state: Pointer, width: int, scores: Pointer, weights: Pointer, count: int, scale: np.float32
) -> None:
    """`weights` may overwrite `scores`. The caller must add the weighted values to the sums."""
    tops = splat(state[width + TOP])
    for at in range(0, count, PANEL):
        tops = maximum(tops, maximum(load(scores + at), load(scores + (at + LANES))))
    top, totals = lane_maximum(tops), splat(0.0)
    for at in range(0, count, LANES):
        weight = exp2((load(scores + at) - splat(top)) * splat(scale))
        store(weights + at, weight)
        totals = totals + weight
    _raise_top(state, width, top, scale)
    state[width + TOTAL] += lane_sum(totals)


@kernel
def merge_state(state: Pointer, width: int, other: Pointer, scale: np.float32) -> None:
    """Adds the keys of another state. If that has none, not a bit changes."""
    if other[width + TOTAL] == 0:
        return
    _raise_top(state, width, other[width + TOP], scale)
    share = exp2(splat((other[width + TOP] - state[width + TOP]) * scale))
    for at in range(0, width, LANES):
        store(state + at, multiply_add(load(other + at), share, load(state + at)))
    state[width + TOTAL] += other[width + TOTAL] * lane_maximum(share)
