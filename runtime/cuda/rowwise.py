"""Triton kernels that work row by row. Arithmetic is in float32 whatever the tensors hold."""

import triton
import triton.language as tl

from runtime.geometry import Function

SILU = tl.constexpr(Function.SILU.value)
GELU = tl.constexpr(Function.GELU.value)
SIGMOID = tl.constexpr(Function.SIGMOID.value)
SQUARED_RELU = tl.constexpr(Function.SQUARED_RELU.value)
SOFTCAP = tl.constexpr(Function.SOFTCAP.value)
CLAMPED_SWIGLU = tl.constexpr(Function.CLAMPED_SWIGLU.value)


@triton.jit
def activate(
    x: tl.tensor, times: tl.tensor, FUNCTION: tl.constexpr, LIMIT: tl.constexpr, ALPHA: tl.constexpr
) -> tl.tensor:
    """`formulas.activate` is its reference."""
    if FUNCTION == SILU:
        x *= tl.sigmoid(x)
    elif FUNCTION == GELU:
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif FUNCTION == SIGMOID:
        x = tl.sigmoid(x)
    elif FUNCTION == SQUARED_RELU:
        x *= tl.maximum(x, 0.0)
    elif FUNCTION == SOFTCAP:
        x = LIMIT * (2 * tl.sigmoid(2 / LIMIT * x) - 1)
    elif FUNCTION == CLAMPED_SWIGLU:
        x = tl.minimum(x, LIMIT)
        x *= tl.sigmoid(ALPHA * x)
        times = tl.minimum(tl.maximum(times, -LIMIT), LIMIT) + 1
    return x * times


@triton.jit
def norm(
    source: tl.tensor,
    weight: tl.tensor,
    target: tl.tensor,
    source_stride: tl.tensor,
    target_stride: tl.tensor,
    epsilon: tl.tensor,
    SIZE: tl.constexpr,
    ADD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One group of one row."""
    row, inside = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK) < SIZE
    column = tl.program_id(1) * SIZE + tl.arange(0, BLOCK)
    x = tl.load(source + row * source_stride + column, inside, 0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x) / SIZE + epsilon) * tl.load(weight + column, inside, 0)
    place = target + row * target_stride + column
    if ADD:
        x += tl.load(place, inside, 0)
    tl.store(place, x, inside)


@triton.jit
def pointwise(
    source: tl.tensor,
    times: tl.tensor,
    target: tl.tensor,
    source_stride: tl.tensor,
    times_stride: tl.tensor,
    target_stride: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    SOURCE_STEP: tl.constexpr,  # 0 if the source is one column
    FUNCTION: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    ADD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, factors = column < WIDTH, tl.full([BLOCK], 1.0, tl.float32)
    x = tl.load(source + row * source_stride + column * SOURCE_STEP, inside, 0).to(tl.float32)
    if times is not None:
        factors = tl.load(times + row * times_stride + column, inside, 0).to(tl.float32)
    result = activate(x, factors, FUNCTION, LIMIT, ALPHA) * scale
    place = target + row * target_stride + column
    if ADD:
        result += tl.load(place, inside, 0)
    tl.store(place, result, inside)
