"""A linear recurrence, token by token, so that its result is the same under any chunking.

A task is one head of one sequence. Its state lies as strips of [key size, STRIP] columns. Columns
do not affect each other, so one strip stays in the first cache while all the tokens pass over it.
"""

from typing import NamedTuple

import numpy as np

from runtime.batch import FIRST_ROW, REPLAYED, REVOCABLE, ROW_COUNT, STATE
from runtime.cpu.instructions import Address, Context
from runtime.cpu.kernels.norm import sum_of_squares
from runtime.cpu.kernels.remember import Ring, ring_row
from runtime.cpu.machine import (
    FLOAT,
    Pointer,
    kernel,
    pointer,
    prefetch,
)
from runtime.cpu.target import LANES
from runtime.cpu.vectors import (
    Vector,
    first_lanes,
    lane_sum,
    load,
    multiply_add,
    splat,
    store,
)
from runtime.cpu.views import View, floats
from runtime.geometry import L2_EPSILON

STRIP = 4 * LANES  # Its eight sums are enough to hide the latency of each.
FACTORS = 5  # for each token; see `_factors`


class Arguments(NamedTuple):
    source: View
    target: View
    ring: Ring
    states: Address  # this layer's part of slot 0
    slot_stride: int
    parameters: Address
    heads: int
    key_heads: int
    key_size: int
    value_size: int
    delta_rule: bool


def scratch_size(key_size: int, tokens: int) -> int:
    return (key_size + 2) * STRIP + tokens * FACTORS


@kernel
def count_tasks(op: Arguments, context: Context) -> int:
    return len(context.batch.extents) * op.heads


@kernel
def _input(op: Arguments, context: Context, span: int, token: int) -> Pointer:
    """A token with a negative number is replayed."""
    extent = context.batch.extents[span]
    if token >= 0:
        return floats(op.source, extent[FIRST_ROW] + token)
    return ring_row(op.ring, extent[STATE], context.batch.positions[extent[FIRST_ROW]] + token)


@kernel
def _parts(op: Arguments, row: Pointer, head: int) -> tuple[Pointer, Pointer, Pointer, Pointer]:
    """A head's query, key, value and step."""
    keys = op.key_heads * op.key_size
    query, values = row + head // (op.heads // op.key_heads) * op.key_size, row + 2 * keys
    step = values + (op.heads * op.value_size + head)
    return query, query + keys, values + head * op.value_size, step


@kernel
def _factors(op: Arguments, row: Pointer, head: int, out: Pointer) -> None:
    """With k and q as they are stored, and S as it was before the token:

    update = out[1] * value + out[2] * (k @ S)
    result = out[3] * (q @ S) + out[4] * update
    S = out[0] * S + outer(k, update)
    """
    query, key, _, gates = _parts(op, row, head)
    parameters, size = pointer(op.parameters, FLOAT) + head, op.key_size
    raw = gates[0] + parameters[op.heads]
    step = raw if raw > 20 else np.log1p(np.exp(raw))
    decay, products = np.exp(parameters[0] * step), splat(0.0)
    for at in range(0, size, LANES):
        products = products + first_lanes(size - at, load(query + at) * load(key + at), splat(0.0))
    query_scale = 1.0
    out[0], out[1], out[2] = decay, step, 0
    if op.delta_rule:
        key_scale = 1 / np.sqrt(sum_of_squares(key, size) + L2_EPSILON)
        query_scale = 1 / np.sqrt((sum_of_squares(query, size) + L2_EPSILON) * size)
        gain = key_scale / (1 + np.exp(-gates[op.heads]))
        out[1], out[2] = gain, -gain * decay * key_scale
    out[3], out[4] = query_scale * decay, query_scale * lane_sum(products)


Strip = tuple[Vector, Vector, Vector, Vector]


@kernel
def _load(at: Pointer) -> Strip:
    return load(at), load(at + LANES), load(at + 2 * LANES), load(at + 3 * LANES)


@kernel
def _store(at: Pointer, strip: Strip) -> None:
    store(at, strip[0])
    store(at + LANES, strip[1])
    store(at + 2 * LANES, strip[2])
    store(at + 3 * LANES, strip[3])


@kernel
def _scaled(factor: float, x: Strip) -> Strip:
    by = splat(factor)
    return by * x[0], by * x[1], by * x[2], by * x[3]


@kernel
def _add_scaled(factor: float, x: Strip, to: Strip) -> Strip:
    by = splat(factor)
    return (
        multiply_add(by, x[0], to[0]),
        multiply_add(by, x[1], to[1]),
        multiply_add(by, x[2], to[2]),
        multiply_add(by, x[3], to[3]),
    )


@kernel
def _fetch(start: Pointer, count: int) -> Pointer:
    """Returns the end of what it has asked for. The hardware fills in any gaps."""
    if count:
        prefetch(start)
        prefetch(start + count // 2)
    return start + count


@kernel
def _run_strip(
    op: Arguments, context: Context, task: int, column: int, stored: Pointer, scratch: Pointer
) -> None:
    span, head = divmod(task, op.heads)
    extent, size, zero = context.batch.extents[span], op.key_size, splat(0.0)
    spare, staged, factors = scratch, scratch + size * STRIP, scratch + (size + 2) * STRIP
    count, skip = extent[ROW_COUNT], pointer(op.parameters, FLOAT)[2 * op.heads + head]
    state, following = stored, stored + size * STRIP
    # Few tokens are bound by memory. Then the next strip is fetched during the loops over this one.
    loops = 2 * (extent[REPLAYED] + count) - min(extent[REVOCABLE], 1)
    pace = -(-STRIP // loops) if loops < 16 else 0
    for token in range(-extent[REPLAYED], count):
        query, key, value, _ = _parts(op, _input(op, context, span, token), head)
        by_key = by_query = (zero, zero, zero, zero)
        for at in range(size):
            row = _load(state + at * STRIP)
            by_key, by_query = (
                _add_scaled(key[at], row, by_key),
                _add_scaled(query[at], row, by_query),
            )
            following = _fetch(following, pace)
        values = _load(value + column)
        update = _add_scaled(factors[1], values, _scaled(factors[2], by_key))
        if token >= 0:
            result = _add_scaled(factors[4], update, _scaled(factors[3], by_query))
            _store(staged, _add_scaled(skip, values, result))
            target = floats(op.target, extent[FIRST_ROW] + token) + (head * op.value_size + column)
            for at in range(min(STRIP, op.value_size - column)):
                target[at] = staged[at]
        is_final = token < count - extent[REVOCABLE]
        if is_final or token < count - 1:
            changed, decay = stored if is_final else spare, factors[0]
            for at in range(size):
                decayed = _scaled(decay, _load(state + at * STRIP))
                _store(changed + at * STRIP, _add_scaled(key[at], update, decayed))
                following = _fetch(following, pace)
            state = changed
        factors = factors + FACTORS


@kernel
def run_task(op: Arguments, context: Context, task: int, scratch: Pointer) -> None:
    span, head = divmod(task, op.heads)
    extent, size = context.batch.extents[span], op.key_size
    columns = -(-op.value_size // STRIP) * STRIP
    state = pointer(op.states, FLOAT) + (extent[STATE] * op.slot_stride + head * size * columns)
    if context.batch.positions[extent[FIRST_ROW]] == extent[REPLAYED]:  # It has taken in no token.
        for at in range(size * columns):
            state[at] = 0
    factors = scratch + (size + 2) * STRIP
    for token in range(-extent[REPLAYED], extent[ROW_COUNT]):
        _factors(op, _input(op, context, span, token), head, factors)
        factors = factors + FACTORS
    for column in range(0, columns, STRIP):
        _run_strip(op, context, task, column, state + column * size, scratch)
