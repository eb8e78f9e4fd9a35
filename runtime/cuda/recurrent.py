"""Convolutions and linear recurrences over state slots. A row whose span is -1 is padding."""

import triton
import triton.language as tl

from runtime import batch, geometry
from runtime.cuda.rowwise import activate

FIRST_ROW = tl.constexpr(batch.FIRST_ROW)
ROW_COUNT = tl.constexpr(batch.ROW_COUNT)
STATE = tl.constexpr(batch.STATE)
REPLAYED = tl.constexpr(batch.REPLAYED)
REVOCABLE = tl.constexpr(batch.REVOCABLE)
EXTENT = tl.constexpr(batch.EXTENT_COLUMNS)
L2_EPSILON = tl.constexpr(geometry.L2_EPSILON)


@triton.jit
def remember(
    source: tl.tensor,
    rings: tl.tensor,
    spans: tl.tensor,
    extents: tl.tensor,
    positions: tl.tensor,
    SOURCE_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    LENGTH: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Copies each sequence's last rows into its ring, where a later pass finds them."""
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    span = tl.load(spans + row)
    extent = extents + tl.maximum(span, 0) * EXTENT
    if (span >= 0) & (row + LENGTH >= tl.load(extent + FIRST_ROW) + tl.load(extent + ROW_COUNT)):
        ring = rings + tl.load(extent + STATE).to(tl.int64) * SLOT_STRIDE
        x = tl.load(source + row * SOURCE_STRIDE + column, column < WIDTH)
        tl.store(ring + tl.load(positions + row) % LENGTH * WIDTH + column, x, column < WIDTH)


@triton.jit
def convolve(
    source: tl.tensor,
    target: tl.tensor,
    filters: tl.tensor,
    rings: tl.tensor,
    spans: tl.tensor,
    extents: tl.tensor,
    positions: tl.tensor,
    SOURCE_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    LENGTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,  # the channels, and then the columns that are passed through
    TAPS: tl.constexpr,
    FUNCTION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    extent, position = (
        extents + tl.maximum(tl.load(spans + row), 0) * EXTENT,
        tl.load(positions + row),
    )
    first, ring = (
        tl.load(extent + FIRST_ROW),
        rings + tl.load(extent + STATE).to(tl.int64) * SLOT_STRIDE,
    )
    is_channel = column < CHANNELS
    newest = tl.load(source + row * SOURCE_STRIDE + column, column < WIDTH, 0).to(tl.float32)
    sums = tl.load(filters + TAPS * CHANNELS + column, is_channel, 0)
    sums += newest * tl.load(filters + (TAPS - 1) * CHANNELS + column, is_channel, 0)
    for back in tl.static_range(1, TAPS):
        if position >= back:
            if row - back >= first:
                earlier = tl.load(source + (row - back) * SOURCE_STRIDE + column, is_channel, 0)
            else:
                earlier = tl.load(
                    ring + (position - back) % LENGTH * CHANNELS + column, is_channel, 0
                )
            tap = tl.load(filters + (TAPS - 1 - back) * CHANNELS + column, is_channel, 0)
            sums += earlier.to(tl.float32) * tap
    result = tl.where(is_channel, activate(sums, 1.0, FUNCTION, 0.0, 0.0), newest)
    tl.store(target + row * WIDTH + column, result, column < WIDTH)


@triton.jit
def recur(
    source: tl.tensor,
    target: tl.tensor,
    parameters: tl.tensor,
    states: tl.tensor,
    rings: tl.tensor,
    extents: tl.tensor,
    positions: tl.tensor,
    STATE_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    LENGTH: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    DELTA_RULE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
) -> None:
    """Some columns of one head's state, which stay in registers while a span's tokens pass.
    `formulas.recurrence_step` is its reference.
    """
    extent, head = extents + tl.program_id(2) * EXTENT, tl.program_id(1)
    first, count = tl.load(extent + FIRST_ROW).to(tl.int64), tl.load(extent + ROW_COUNT)
    if count > 0:
        slot, replayed = tl.load(extent + STATE).to(tl.int64), tl.load(extent + REPLAYED)
        start, last_final = tl.load(positions + first), count - 1 - tl.load(extent + REVOCABLE)
        at, column = (
            tl.arange(0, KEY_BLOCK),
            tl.program_id(0) * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK),
        )
        is_key, is_value = at < KEY_SIZE, column < VALUE_SIZE
        inside = is_key[:, None] & is_value[None, :]
        stored = (
            states
            + slot * STATE_STRIDE
            + (head * KEY_SIZE + at[:, None]) * VALUE_SIZE
            + column[None, :]
        )
        # A state that has taken in no token is zero, whatever its slot holds.
        stored_keys = tl.where(start > replayed, KEY_SIZE, 0)
        state = tl.load(stored, inside & (at[:, None] < stored_keys), 0)
        rate, bias = tl.load(parameters + head), tl.load(parameters + HEADS + head)
        skip = tl.load(parameters + 2 * HEADS + head)
        KEYS: tl.constexpr = KEY_HEADS * KEY_SIZE
        own_key = head // (HEADS // KEY_HEADS) * KEY_SIZE + at
        for token in range(-replayed, count):
            if token >= 0:
                row = source + (first + token) * WIDTH
            else:
                row = rings + slot * SLOT_STRIDE + (start + token) % LENGTH * WIDTH
            query = tl.load(row + own_key, is_key, 0).to(tl.float32)
            key = tl.load(row + KEYS + own_key, is_key, 0).to(tl.float32)
            value = tl.load(row + 2 * KEYS + head * VALUE_SIZE + column, is_value, 0).to(tl.float32)
            gates = row + 2 * KEYS + HEADS * VALUE_SIZE + head
            raw = tl.load(gates).to(tl.float32) + bias
            step = _softplus(raw)
            state *= tl.exp(rate * step)
            if DELTA_RULE:
                query *= tl.rsqrt((tl.sum(query * query) + L2_EPSILON) * KEY_SIZE)
                key *= tl.rsqrt(tl.sum(key * key) + L2_EPSILON)
                beta = 1 / (1 + tl.exp(-tl.load(gates + HEADS).to(tl.float32)))
                update = beta * (value - tl.sum(state * key[:, None], 0))
            else:
                update = step * value
            state += key[:, None] * update[None, :]
            if token >= 0:
                result = tl.sum(state * query[:, None], 0) + skip * value
                place = target + ((first + token) * HEADS + head) * VALUE_SIZE + column
                tl.store(place, result, is_value)
            if token == last_final:
                tl.store(stored, state, inside)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    # Adding 1 to a small exponential would lose its digits, so that case takes a series.
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(small < 1e-3, small - small * small / 2, tl.log(1 + small))
