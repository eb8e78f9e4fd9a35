"""Unpacks quantised weights in registers. `weights/packed.py` says what the fields mean."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from runtime.operations import Matrix
from runtime.weights.packed import E2M1

_MINIFLOATS = {torch.float8_e4m3fn: 4, torch.float8_e8m0fnu: 8}  # their bits of exponent


class Fields(NamedTuple):
    """Each is [rows, groups or blocks], or None. So is the table, which is a vector."""

    scales: Any = None
    zeros: Any = None
    minimums: Any = None
    factors: Any = None
    minimum_factors: Any = None
    table: Any = None


class Format(NamedTuple):
    """A layout, in the numbers that a kernel is compiled for."""

    bits: int
    group: int
    block: int
    zero: int
    inputs: int  # with their padding
    code_exponent: int  # How many of a code's bits are an exponent, if it is a small float.
    scale_exponent: int


def arguments(matrix: Matrix) -> dict[str, Any]:
    if not (layout := matrix.layout):
        return {"fields": None, "FORMAT": None}
    # Triton has float8 only on the newest GPUs.
    fields = {
        name: field.view(torch.uint8) if field.dtype in _MINIFLOATS else field
        for name, field in matrix.fields.items()
    }
    format = Format(
        layout.bits,
        layout.group,
        layout.block,
        layout.zero,
        inputs=matrix.weight.shape[1] * 32 // layout.bits,
        code_exponent=4 if layout.is_fp8 else 2 if layout.table == E2M1 else 0,
        scale_exponent=_MINIFLOATS.get(layout.scale_type, 0),
    )
    return {"fields": Fields(**fields), "FORMAT": format}


@triton.jit
def _minifloat(codes: tl.tensor, BITS: tl.constexpr, EXPONENT: tl.constexpr) -> tl.tensor:
    """Moves the bits to their places in a float32, and then corrects the exponent's bias."""
    if EXPONENT == 8:  # It has no sign and no fraction, and 0 stands for a subnormal number.
        return tl.maximum(codes << 23, 1 << 22).to(tl.float32, bitcast=True)
    KEPT: tl.constexpr = (1 << (23 + EXPONENT)) - 1 - (1 << 31)
    bits = ((codes << (32 - BITS)) >> (8 - EXPONENT)) & KEPT
    return bits.to(tl.float32, bitcast=True) * 2.0 ** (128 - 2 ** (EXPONENT - 1))


@triton.jit
def _with_upper_parts(words: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    """Each word, and then that word shifted. Unlike a broadcast, this keeps both in one thread."""
    return tl.interleave(words, words >> SHIFT)


@triton.jit
def _plane(
    words: tl.tensor,
    start: tl.tensor,
    FORMAT: tl.constexpr,
    BITS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """The bits that the plane of this width gives to each code, with four codes in each word.
    See `weights/planes.py`.
    """
    EACH: tl.constexpr = 32 // BITS
    SHIFT: tl.constexpr = FORMAT.bits // (2 * BITS) * (2 * BITS)  # the wider planes come first
    at = tl.multiple_of(start // EACH, DEPTH // EACH) + tl.arange(0, DEPTH // EACH)[None, :]
    found = tl.load(words + FORMAT.inputs // 32 * SHIFT + at, at < FORMAT.inputs // EACH, 0)
    for step in tl.static_range(3):
        if 4 >> step >= BITS:
            found = _with_upper_parts(found, 4 >> step)
    return (found & tl.full([], (2**BITS - 1) * 0x01010101, tl.uint32)) << SHIFT


@triton.jit
def _values(codes: tl.tensor, fields: Fields, FORMAT: tl.constexpr) -> tl.tensor:
    """What the codes stand for, less any zero that all groups share."""
    if FORMAT.code_exponent:
        return _minifloat(codes, FORMAT.bits, FORMAT.code_exponent)
    if fields.table is not None:
        return tl.load(fields.table + codes)
    return codes.to(tl.float32) - FORMAT.zero


@triton.jit
def _field(
    field: tl.tensor, rows: tl.tensor, at: tl.tensor, INPUTS: tl.constexpr, EACH: tl.constexpr
) -> tl.tensor:
    return tl.load(field + rows[:, None] * (INPUTS // EACH) + at // EACH, at < INPUTS, 0)


@triton.jit
def unpack(
    weight: tl.tensor,
    fields: Fields,
    rows: tl.tensor,
    start: tl.tensor,
    FORMAT: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """These rows' weights for DEPTH inputs from `start`, in float32."""
    INPUTS: tl.constexpr = FORMAT.inputs
    words = weight + rows[:, None] * (INPUTS // 32 * FORMAT.bits)
    codes = tl.zeros([rows.shape[0], DEPTH // 4], tl.uint32)
    for power in tl.static_range(4):
        if FORMAT.bits & (1 << power):
            codes |= _plane(words, start, FORMAT, 1 << power, DEPTH)
    codes = _with_upper_parts(_with_upper_parts(codes, 16), 8) & 255
    values = _values(codes.to(tl.int32), fields, FORMAT)

    # A run is as many inputs as surely share a group, and is a power of two.
    RUN: tl.constexpr = min(DEPTH, FORMAT.group & -FORMAT.group)
    at = start + RUN * tl.arange(0, DEPTH // RUN)[None, :]
    scales = _field(fields.scales, rows, at, INPUTS, FORMAT.group)
    if FORMAT.scale_exponent:
        scales = _minifloat(scales.to(tl.int32), 8, FORMAT.scale_exponent)
    scales = scales.to(tl.float32)
    if FORMAT.block:
        scales *= _field(fields.factors, rows, at, INPUTS, FORMAT.block).to(tl.float32)
    runs = tl.reshape(values, [rows.shape[0], DEPTH // RUN, RUN])
    if fields.zeros is not None:
        runs -= _field(fields.zeros, rows, at, INPUTS, FORMAT.group).to(tl.float32)[:, :, None]
    runs *= scales[:, :, None]
    if fields.minimums is not None:
        minimums = _field(fields.minimums, rows, at, INPUTS, FORMAT.group).to(tl.float32)
        if FORMAT.block:
            factors = _field(fields.minimum_factors, rows, at, INPUTS, FORMAT.block)
            minimums *= factors.to(tl.float32)
        runs -= minimums[:, :, None]
    return tl.reshape(runs, [rows.shape[0], DEPTH])


@triton.jit(do_not_specialize=["count", "first", "first_block"])
def unpack_rows(
    weight: tl.tensor,
    fields: Fields,
    chosen: tl.tensor,  # the rows' numbers; without it, they are those from `first` on
    out: tl.tensor,
    count: tl.tensor,
    first: tl.tensor,
    first_block: tl.tensor,  # of inputs, which is where `out` starts
    FORMAT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    DEPTH_BLOCK: tl.constexpr,
) -> None:
    own = tl.minimum(tl.program_id(0) * ROW_BLOCK + tl.arange(0, ROW_BLOCK), count - 1).to(tl.int64)
    rows = first + own if chosen is None else tl.load(chosen + own).to(tl.int64)
    start = tl.program_id(1) * DEPTH_BLOCK
    values = unpack(weight, fields, rows, first_block * DEPTH_BLOCK + start, FORMAT, DEPTH_BLOCK)
    at = start + tl.arange(0, DEPTH_BLOCK)[None, :]
    tl.store(out + own[:, None] * WIDTH + at, values, at < WIDTH)
