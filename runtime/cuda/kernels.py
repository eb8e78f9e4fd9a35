"""Triton kernels that work row by row. Arithmetic is in float32 whatever the tensors hold."""

import triton
import triton.language as tl


@triton.jit
def norm(
    source: tl.tensor,
    weight: tl.tensor,
    target: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.arange(0, BLOCK)
    row = tl.program_id(0).to(tl.int64) * WIDTH + at
    x = tl.load(source + row, at < WIDTH, 0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon)
    tl.store(target + row, x * tl.load(weight + at, at < WIDTH, 0).to(tl.float32), at < WIDTH)


@triton.jit
def gate(source: tl.tensor, target: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gates = tl.load(source + 2 * row * WIDTH + at, at < WIDTH, 0).to(tl.float32)
    ups = tl.load(source + (2 * row + 1) * WIDTH + at, at < WIDTH, 0).to(tl.float32)
    tl.store(target + row * WIDTH + at, gates * tl.sigmoid(gates) * ups, at < WIDTH)


@triton.jit
def rotate_and_store(
    qkv: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    norms: tl.tensor,
    epsilon: tl.tensor,
    PAGE_STRIDE: tl.constexpr,
    PAGE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
) -> None:
    """Some heads of one row: queries, then keys, then values. A slot of -1 is padding."""
    row, half = tl.program_id(0).to(tl.int64), SIZE // 2
    head = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    at = tl.arange(0, HALF_BLOCK)[None, :]
    inside = (head < HEADS + 2 * KV_HEADS) & (at < half)
    turns = head < HEADS + KV_HEADS
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * SIZE + at
    first = tl.load(source, inside, 0).to(tl.float32)
    second = tl.load(source + half, inside, 0).to(tl.float32)
    if norms is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1)[:, None] / SIZE + epsilon)
        weight = norms + tl.where(head < HEADS, 0, SIZE) + at
        first *= tl.where(turns, scale * tl.load(weight, inside, 0).to(tl.float32), 1.0)
        second *= tl.where(turns, scale * tl.load(weight + half, inside, 0).to(tl.float32), 1.0)
    if cosines is not None:
        cos = tl.where(turns, tl.load(cosines + row * half + at, at < half, 0), 1.0)
        sin = tl.where(turns, tl.load(sines + row * half + at, at < half, 0), 0.0)
        first, second = first * cos - second * sin, second * cos + first * sin
    target = queries + (row * HEADS + head) * SIZE + at
    tl.store(target, first, inside & (head < HEADS))
    tl.store(target + half, second, inside & (head < HEADS))
    slot = tl.load(slots + row).to(tl.int64)
    cached = inside & (head >= HEADS) & (slot + tl.zeros_like(at) >= 0)
    place = cache + slot // PAGE * PAGE_STRIDE + ((head - HEADS) * PAGE + slot % PAGE) * SIZE + at
    tl.store(place, first, cached)
    tl.store(place + half, second, cached)
