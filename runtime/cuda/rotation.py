"""Normalises and rotates queries and keys, and puts keys and values in their pages."""

import triton
import triton.language as tl

from runtime import int8_cache

LARGEST_CODE = tl.constexpr(int8_cache.LARGEST_CODE)
SMALLEST_MAGNITUDE = tl.constexpr(int8_cache.SMALLEST_MAGNITUDE)


@triton.jit
def _prepare(
    own: tl.tensor,
    weight: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    epsilon: tl.tensor,
    head: tl.tensor,
    at: tl.tensor,
    inside: tl.tensor,
    SIZE: tl.constexpr,
    NORMED: tl.constexpr,
    PAIRS: tl.constexpr,
) -> tl.tensor:
    x = tl.load(own + head * SIZE + at, inside, 0).to(tl.float32)
    if NORMED:
        scale = tl.rsqrt(tl.sum(x * x, 1)[:, None] / SIZE + epsilon)
        x *= scale * tl.load(weight + at, at < SIZE, 0)
    if PAIRS > 0:
        is_first, turns = at < PAIRS, at < 2 * PAIRS
        partner = tl.where(is_first, at + PAIRS, at - PAIRS)
        other = tl.load(own + head * SIZE + partner, inside & turns, 0).to(tl.float32)
        if NORMED:
            other *= scale * tl.load(weight + partner, turns, 0)
        cos, sin = tl.load(cosines + at % PAIRS, turns, 1), tl.load(sines + at % PAIRS, turns, 0)
        x = x * cos + other * tl.where(is_first, -sin, sin)
    return x


@triton.jit
def _hadamard(x: tl.tensor, at: tl.tensor, STAGES: tl.constexpr) -> tl.tensor:
    """See `int8_cache.hadamard`."""
    for stage in tl.static_range(STAGES):
        partners = tl.gather(x, tl.broadcast_to(at ^ (1 << stage), x.shape), 1)
        x = partners + tl.where((at & (1 << stage)) == 0, x, -x)
    return x * 0.5 ** (STAGES / 2)


@triton.jit
def _encode(x: tl.tensor, scales: tl.tensor, is_real: tl.tensor) -> tl.tensor:
    """Stores each head's scale, and returns its codes. See `int8_cache.encode`."""
    # A maximum loses a NaN, so elements times zero are summed too: that is 0 if all are finite.
    magnitude = tl.maximum(tl.max(tl.abs(x), 1), SMALLEST_MAGNITUDE) + tl.sum(x * 0, 1)
    scale = magnitude[:, None] / LARGEST_CODE
    tl.store(scales, scale, is_real)
    return tl.floor(x / scale + 0.5).to(tl.int8)


@triton.jit
def rotate_and_store(
    queries: tl.tensor,
    keys: tl.tensor,  # If there are none, the grid must have no programs for them.
    values: tl.tensor,
    out: tl.tensor,
    cache: tl.tensor,
    key_scales: tl.tensor,  # Only an int8 cache has scales.
    value_scales: tl.tensor,
    slots: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    query_scales: tl.tensor,
    norms: tl.tensor,
    epsilon: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    ANGLE_STRIDE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    SCALE_STRIDE: tl.constexpr,
    PAGE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    NORMS: tl.constexpr,  # how many of queries, keys and values have one
    HADAMARD_STAGES: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    SIZE_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
) -> None:
    """Some query heads of one row, or some of its kv heads. A slot of -1 is padding."""
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, SIZE_BLOCK)[None, :]
    head = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    FIRST_KV: tl.constexpr = (HEADS + HEAD_BLOCK - 1) // HEAD_BLOCK * HEAD_BLOCK
    cosines, sines = cosines + row * ANGLE_STRIDE, sines + row * ANGLE_STRIDE
    if tl.program_id(1) * HEAD_BLOCK < FIRST_KV:
        is_query = (head < HEADS) & (at < SIZE)
        query = _prepare(
            queries + row * QUERY_STRIDE,
            norms,
            cosines,
            sines,
            epsilon,
            head,
            at,
            is_query,
            SIZE=SIZE,
            NORMED=NORMS > 0,
            PAIRS=PAIRS,
        )
        query = _hadamard(query, at, HADAMARD_STAGES)
        if query_scales is not None:
            query *= tl.load(query_scales + row)
        tl.store(out + (row * HEADS + head) * SIZE + at, query, is_query)
    else:
        kv_head, slot = head - FIRST_KV, tl.load(slots + row).to(tl.int64)
        is_real = (kv_head < KV_HEADS) & (slot + tl.zeros_like(kv_head) >= 0)
        page, token = cache + slot // PAGE * PAGE_STRIDE, kv_head * PAGE + slot % PAGE
        column = tl.arange(0, VALUE_BLOCK)[None, :]
        is_key, is_value = is_real & (at < SIZE), is_real & (column < VALUE_SIZE)
        key = _prepare(
            keys + row * KEY_STRIDE,
            norms + SIZE,
            cosines,
            sines,
            epsilon,
            kv_head,
            at,
            is_key,
            SIZE=SIZE,
            NORMED=NORMS > 1,
            PAIRS=PAIRS,
        )
        key = _hadamard(key, at, HADAMARD_STAGES)
        value = _prepare(
            values + row * VALUE_STRIDE,
            norms + 2 * SIZE,
            cosines,
            sines,
            epsilon,
            kv_head,
            column,
            is_value,
            SIZE=VALUE_SIZE,
            NORMED=NORMS > 2,
            PAIRS=0,
        )
        if key_scales is not None:
            scale_offset = slot // PAGE * SCALE_STRIDE + token
            key = _encode(key, key_scales + scale_offset, is_real)
            value = _encode(value, value_scales + scale_offset, is_real)
        tl.store(page + token * SIZE + at, key, is_key)
        tl.store(page + KV_HEADS * PAGE * SIZE + token * VALUE_SIZE + column, value, is_value)
