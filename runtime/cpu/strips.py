"""How a packed matrix lies in memory, and the LLVM IR that unpacks one strip of it.

A task's columns are cut into BANDS, and the matrix is [BANDS, tasks, periods] of records. So a
thread reads several ascending streams, which keeps memory busier than one. A record has each field
as [groups or blocks, BAND], and then the codes as [strips, words, BAND]. A strip's words are those
of each plane in turn. FP8 codes are [inputs, BAND] bytes instead.
"""

from functools import reduce
from itertools import accumulate
from typing import Any

import torch
from llvmlite import ir

from runtime.cpu.bytewise import BYTES, I8, emit_lookup, fitted
from runtime.cpu.machine import I64
from runtime.cpu.target import HAS_HALF_CONVERSION, LANES, TASK_COLUMNS
from runtime.cpu.vectors import FLOATS, SHORTS, WORDS, emit_load
from runtime.weights.packed import STRIP, Layout
from runtime.weights.planes import WORD_BYTES, planes_of

STEPS = STRIP // WORD_BYTES  # A step is the four inputs whose weights fill a lane.
BAND = 2 * LANES if LANES == 16 else LANES  # columns, whose strip fills half of the registers
BANDS = TASK_COLUMNS // BAND
E4M3_SHORTFALL = 256.0


def record_bytes(layout: Layout) -> int:
    return layout.period_bytes * BAND


def byte_values(layout: Layout) -> range:
    """What the bytes that its codes are unpacked to can be."""
    _, integers = _as_integers(layout)
    return fitted(range(min(integers), max(integers) + 1))


class Strip:
    """One vector of columns, over STRIP inputs. A weight is its byte in a `step` less its `zero`,
    or else its `float`. That is multiplied by its `scale`, and its `minimum` is taken away.
    """

    def __init__(self, builder: Any, layout: Layout, band: Any, index: Any, column: Any) -> None:
        """`band` points to a band's first record, in which these start at `column`."""
        self._builder, self._layout, self._column = builder, layout, column
        strips = I64(layout.period // STRIP)
        start = builder.mul(builder.udiv(index, strips), I64(record_bytes(layout)))
        self._record, self._index = builder.gep(band, [start]), builder.urem(index, strips)
        sizes = [
            layout.period // each.inputs * each.dtype.itemsize for each in layout.fields.values()
        ]
        self._starts = dict(
            zip([*layout.fields, "codes"], accumulate(sizes, initial=0), strict=True)
        )

        self._unit, self._integers = _as_integers(layout)
        self.values = byte_values(layout)
        self._moved = self.values[0] - min(self._integers)

    def step(self, step: int) -> Any:
        """The weights for four inputs, as bytes that are among `values`."""
        builder, layout, parts = self._builder, self._layout, []
        for plane in planes_of(layout.bits):
            word, place = divmod(step * plane.bits, 8)
            # The planes before this one have a word for each of their bits.
            index = builder.add(builder.mul(self._index, I64(layout.bits)), I64(plane.shift + word))
            words = emit_load(builder, self._element("codes", index, WORD_BYTES), WORDS)
            shift = builder.lshr if place > plane.shift else builder.shl
            moved = builder.bitcast(shift(words, WORDS(abs(place - plane.shift))), BYTES)
            parts.append(builder.and_(moved, BYTES((2**plane.bits - 1) << plane.shift)))
        codes = reduce(builder.or_, parts)
        if layout.table:
            return emit_lookup(builder, [value + self._moved for value in self._integers], codes)
        return builder.add(codes, BYTES(self._moved))

    def float(self, at: int) -> Any:
        """The FP8 weights for one input."""
        index = self._builder.add(self._builder.mul(self._index, I64(STRIP)), I64(at))
        return _emit_e4m3(self._builder, self._element("codes", index, 1))

    def scale(self, at: int) -> Any:
        """For the group that holds this input of the strip."""
        scale = self._product("scales", "factors", at)
        return scale if self._unit == 1 else self._builder.fmul(scale, FLOATS(self._unit))

    def zero(self, at: int) -> Any:
        """The byte that stands for zero, or None if that is 0."""
        if self._layout.has_zeros:
            return self._builder.fadd(self._field("zeros", at), FLOATS(float(self._moved)))
        zero = self._layout.zero + self._moved
        return FLOATS(float(zero)) if zero else None

    def minimum(self, at: int) -> Any:
        return (
            self._product("minimums", "minimum_factors", at) if self._layout.has_minimums else None
        )

    def _product(self, name: str, factor: str, at: int) -> Any:
        value = self._field(name, at)
        return self._builder.fmul(value, self._field(factor, at)) if self._layout.block else value

    def _field(self, name: str, at: int) -> Any:
        builder, (dtype, inputs) = self._builder, self._layout.fields[name]
        first = builder.add(builder.mul(self._index, I64(STRIP)), I64(at))
        index = builder.udiv(first, I64(inputs))
        return _emit_floats(builder, self._element(name, index, dtype.itemsize), dtype)

    def _element(self, name: str, index: Any, size: int) -> Any:
        builder = self._builder
        within = builder.add(builder.mul(index, I64(BAND)), self._column)
        start = I64(self._starts[name] * BAND)
        return builder.gep(self._record, [builder.add(start, builder.mul(within, I64(size)))])


def _as_integers(layout: Layout) -> tuple[float, list[int]]:
    """A unit, and each code's value as a multiple of it."""
    if layout.is_fp8:
        return E4M3_SHORTFALL, [0]
    values = layout.table or range(2**layout.bits)
    parts = max(float(value).as_integer_ratio()[1] for value in values)
    return 1 / parts, [int(value * parts) for value in values]


def _emit_floats(builder: Any, address: Any, dtype: torch.dtype) -> Any:
    if dtype == torch.float32:
        return emit_load(builder, address, FLOATS)
    if dtype == torch.float16:
        return _emit_halves(builder, emit_load(builder, address, SHORTS))
    if dtype == torch.bfloat16:
        words = builder.zext(emit_load(builder, address, SHORTS), WORDS)
        return builder.bitcast(builder.shl(words, WORDS(16)), FLOATS)
    if dtype == torch.float8_e4m3fn:
        return builder.fmul(_emit_e4m3(builder, address), FLOATS(E4M3_SHORTFALL))
    widen = builder.sext if dtype == torch.int8 else builder.zext
    words = widen(emit_load(builder, address, ir.VectorType(I8, LANES)), WORDS)
    if dtype == torch.float8_e8m0fnu:  # An exponent of 0 stands for a subnormal float32.
        is_least = builder.icmp_unsigned("==", words, WORDS(None))
        bits = builder.select(is_least, WORDS(1 << 22), builder.shl(words, WORDS(23)))
        return builder.bitcast(bits, FLOATS)
    return builder.sitofp(words, FLOATS)


def _emit_e4m3(builder: Any, address: Any) -> Any:
    """Read as the top bits of a float16, the values are E4M3_SHORTFALL times too small."""
    shorts = builder.sext(emit_load(builder, address, ir.VectorType(I8, LANES)), SHORTS)
    return _emit_halves(builder, builder.and_(builder.shl(shorts, SHORTS(7)), SHORTS(0xBFFF)))


def _emit_halves(builder: Any, shorts: Any) -> Any:
    if HAS_HALF_CONVERSION:
        return builder.fpext(builder.bitcast(shorts, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
    bits = builder.and_(builder.shl(builder.sext(shorts, WORDS), WORDS(13)), WORDS(0x8FFFFFFF))
    return builder.fmul(builder.bitcast(bits, FLOATS), FLOATS(2.0**112))
