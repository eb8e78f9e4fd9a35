"""A reader for each way of storing a quantised matrix. Checkpoints mix formats by layer, so the
tensors choose the reader, and the config says only what they cannot.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, float8_e4m3fn, float8_e8m0fnu, int8, int32, uint8

from runtime.errors import LoadError
from runtime.weights.files import FLOATS, Entry, find_entry, take_rows
from runtime.weights.packed import Layout
from runtime.weights.quantized.bits import take_columns, unpack_awq_columns, unpack_bits
from runtime.weights.quantized.matrix import RowReader, StoredMatrix
from runtime.weights.quantized.schemes import FP8, MXFP4, NVFP4, WHOLE_ROW, Quantization
from runtime.weights.source import Shape

Block = tuple[int, int]  # the rows and inputs that share a scale

_EXPONENTS = (uint8, float8_e8m0fnu)
_PER_CHANNEL, _PER_TENSOR = (1, WHOLE_ROW), (WHOLE_ROW, WHOLE_ROW)
_GPTQ_ONES = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}  # a word with 1 in each code


@dataclass
class Parts:
    """Finds the tensors of one matrix, or of one stack of them, and notes which were used."""

    entries: Mapping[str, Entry]
    quantization: Quantization
    name: str
    shape: Shape  # [outputs, inputs], or with the experts before those
    transposed: bool = False
    used: set[str] = field(default_factory=set)

    def __contains__(self, suffix: str) -> bool:
        return part_name(self.name, suffix) in self.entries

    def __getitem__(self, suffix: str) -> Entry:
        self.used.add(name := part_name(self.name, suffix))
        return find_entry(self.entries, name)

    @property
    def outputs(self) -> int:
        return self.shape[-2]

    @property
    def inputs(self) -> int:
        return self.shape[-1]

    def rows_of(self, entry: Entry, width: int) -> RowReader:
        """For a tensor that has `width` elements for each of the matrix's rows."""
        last = (width, self.outputs) if self.transposed else (self.outputs, width)
        entry.with_shape((*self.shape[:-2], *last))

        def read(rows: Tensor) -> Tensor:
            tensor = entry.mapped()
            return take_rows(tensor.mT if self.transposed else tensor, rows, len(self.shape) - 1)

        return read

    def stated_blocks(self) -> list[Block]:
        """A count of scales does not give their block's size, since the last may be partial."""
        own = self.quantization.scheme(self.name)
        schemes = [own, *self.quantization.schemes] if own else self.quantization.schemes
        stated = [(scheme.block_rows, scheme.layout.group) for scheme in schemes]
        return [_PER_TENSOR, _PER_CHANNEL, *stated]

    def grid_of(self, entry: Entry, blocks: list[Block]) -> tuple[int, RowReader]:
        """For a tensor with an element for each block, of the first of these sizes that fits.
        Returns how many inputs share an element, too.
        """
        stack, shape = self.shape[:-2], entry.shape
        if math.prod(shape) == 1:
            shape = (*stack, 1, 1)
        elif shape in (stack, self.shape[:-1]):  # Axes of size 1 may be left out.
            shape = (*shape, 1, 1)[: len(self.shape)]
        elif self.transposed:
            shape = (*shape[:-2], *reversed(shape[-2:]))
        for height, group in blocks:
            if shape == (*stack, math.ceil(self.outputs / height), math.ceil(self.inputs / group)):
                break
        else:
            raise entry.misfit(f"that fits no group size in the config for {list(self.shape)}")

        def read(rows: Tensor) -> Tensor:
            tensor = entry.mapped()
            if self.transposed and tensor.dim() == len(shape):
                tensor = tensor.mT
            grid = tensor.reshape(-1, *shape[-2:]).expand(math.prod(stack), -1, -1)
            expert, row = rows // self.outputs, rows % self.outputs
            return take_rows(grid, expert * shape[-2] + row // height, axes=2)

        return group, read


def part_name(name: str, suffix: str) -> str:
    """A suffix like `_scale` extends the weight's name, and one like `.scales` its module's."""
    return name.removesuffix(".weight") + suffix if suffix.startswith(".") else name + suffix


def find_codes(entries: Mapping[str, Entry], name: str) -> tuple[str, Entry] | None:
    """The suffix and the tensor that hold this one's values, whether they are quantised or not."""
    for suffix in _READERS:
        if entry := entries.get(part_name(name, suffix)):
            return suffix, entry
    return None


def open_matrix(parts: Parts) -> StoredMatrix | None:
    """None if there is no such tensor, or it is not quantised."""
    if not (found := find_codes(parts.entries, parts.name)):
        return None
    suffix, entry = found
    if not suffix and entry.dtype.is_floating_point and entry.dtype.itemsize > 1:
        return None
    if len(parts.shape) < 2:
        raise entry.misfit("only matrices can be quantised")
    return _READERS[suffix](parts, parts[suffix])


def looks_transposed(entries: Mapping[str, Entry], name: str, shape: Shape) -> bool:
    """Whether a stack is stored as [experts, inputs, outputs]. Its scales tell if it is square."""
    codes = entries.get(name)
    if len(shape) != 3 or not codes or len(codes.shape) != 3 or codes.shape[2] != shape[1]:
        return False
    if codes.shape[1] != shape[1]:
        return True
    scales = entries.get(f"{name}_scale") or entries.get(f"{name}_scale_inv")
    return bool(scales and len(scales.shape) == 3 and scales.shape[1] < scales.shape[2])


def _scales_entry(parts: Parts) -> Entry:
    """Both names stand for a factor, despite the `inv`."""
    return parts["_scale_inv" if "_scale_inv" in parts else "_scale"]


def _scaled(
    parts: Parts, layout: Layout, codes: RowReader, entry: Entry, blocks: list[Block]
) -> StoredMatrix:
    group, scales = parts.grid_of(entry, blocks)
    scale_type = float8_e8m0fnu if entry.dtype in _EXPONENTS else entry.dtype
    layout = replace(layout, group=group, scale_type=scale_type)
    return StoredMatrix(layout, codes, {"scales": lambda rows: scales(rows).view(scale_type)})


def _bit_width(entry: Entry, words: int, count: int, known: tuple[int, ...] | range) -> int:
    for bits in known:
        if words == math.ceil(count * bits / 32):
            return bits
    raise entry.misfit(f"config.json describes {count} inputs")


def _reordered(parts: Parts, matrix: StoredMatrix, suffix: str) -> StoredMatrix:
    if suffix in parts or parts.quantization.act_order:
        return matrix.with_g_idx(parts[suffix], parts.inputs)
    return matrix


def _weight(parts: Parts, entry: Entry) -> StoredMatrix:
    """The codes have the weight's own name in FP8, in W8A8 and in ModelOpt's formats."""
    entry.with_type(float8_e4m3fn, int8, uint8)
    if entry.dtype == uint8:
        return _fp4(parts, entry)
    read = parts.rows_of(entry, parts.inputs)
    if entry.dtype == int8:
        return _compressed_integers(parts, 8, lambda rows: read(rows).view(uint8) ^ 128)
    scales = _scales_entry(parts).with_type(*FLOATS, *_EXPONENTS)
    return _scaled(parts, FP8, lambda rows: read(rows).view(uint8), scales, parts.stated_blocks())


def _weight_packed(parts: Parts, entry: Entry) -> StoredMatrix:
    """compressed-tensors' codes of under a byte."""
    if entry.with_type(int32, uint8).dtype == uint8:
        return _fp4(parts, entry)
    words = entry.shape[-1] if entry.shape else 0
    bits, read = _bit_width(entry, words, parts.inputs, range(1, 9)), parts.rows_of(entry, words)
    stated = parts["_shape"].with_type(int32, torch.int64).with_shape((len(parts.shape),))
    if tuple(stated.mapped().tolist()) != parts.shape:
        raise stated.misfit(f"its values are not {list(parts.shape)}, which config.json describes")
    return _compressed_integers(
        parts, bits, lambda rows: unpack_bits(read(rows), bits, parts.inputs)
    )


def _compressed_integers(parts: Parts, bits: int, codes: RowReader) -> StoredMatrix:
    """compressed-tensors' codes and zero points are signed. Packing adds half their range."""
    scales, half = parts["_scale"].with_type(*FLOATS), 2 ** (bits - 1)
    layout = Layout(bits, WHOLE_ROW, scales.dtype, zero=half)
    matrix = _scaled(parts, layout, codes, scales, parts.stated_blocks())
    scheme = parts.quantization.scheme(parts.name)
    if "_zero_point" in parts or (scheme and scheme.layout.has_zeros):
        zeros = _compressed_zeros(parts, scales, bits)
        matrix = matrix.with_zeros(zeros, math.prod(parts.shape[:-1]))
    return _reordered(parts, matrix, "_g_idx")


def _compressed_zeros(parts: Parts, scales: Entry, bits: int) -> RowReader:
    entry = parts["_zero_point"].with_type(int8, int32)
    if entry.dtype == int8:
        _, signed = parts.grid_of(entry.with_shape(scales.shape), parts.stated_blocks())
        return lambda rows: signed(rows).view(uint8) + 2 ** (bits - 1)
    groups = scales.shape[-1] if scales.shape else 1
    entry.with_shape((*parts.shape[:-2], math.ceil(parts.outputs * bits / 32), groups))

    def read(rows: Tensor) -> Tensor:
        words = entry.mapped().mT.flatten(0, -2)  # They are packed along the outputs.
        zeros = unpack_bits(words, bits, parts.outputs).view(-1, groups, parts.outputs)
        return take_rows(zeros.mT, rows, axes=2)

    return read


def _fp4(parts: Parts, entry: Entry) -> StoredMatrix:
    """NVFP4 and MXFP4, which differ in their scales."""
    read = parts.rows_of(entry, math.ceil(parts.inputs / 2))
    scales = _scales_entry(parts).with_type(float8_e4m3fn, *_EXPONENTS)
    layout = MXFP4 if scales.dtype in _EXPONENTS else NVFP4
    matrix = _scaled(
        parts,
        layout,
        lambda rows: unpack_bits(read(rows), 4, parts.inputs),
        scales,
        [(1, layout.group)],
    )
    if layout is MXFP4:
        return matrix
    divides = "_packed" in parts  # compressed-tensors stores the reciprocal of ModelOpt's factor.
    entry = parts["_global_scale" if divides else "_scale_2"].with_type(*FLOATS)
    _, stored = parts.grid_of(entry, [_PER_TENSOR, _PER_CHANNEL])

    def factors(rows: Tensor) -> Tensor:
        return stored(rows).float().reciprocal() if divides else stored(rows).float()

    return replace(matrix, fields=matrix.fields | {"factors": factors})


def _blocks(parts: Parts, entry: Entry) -> StoredMatrix:
    """gpt-oss's MXFP4. It is never transposed, though the floats that it stands for are."""
    groups, axes = (*parts.shape[:-1], parts.inputs // MXFP4.group), len(parts.shape) - 1
    entry.with_type(uint8).with_shape((*groups, MXFP4.group // 2))
    scales = parts["_scales"].with_type(*_EXPONENTS).with_shape(groups)
    return StoredMatrix(
        MXFP4,
        lambda rows: unpack_bits(take_rows(entry.mapped(), rows, axes), 4, parts.inputs),
        {"scales": lambda rows: take_rows(scales.mapped(), rows, axes).view(float8_e8m0fnu)},
    )


def _qweight(parts: Parts, entry: Entry) -> StoredMatrix:
    """AWQ and GPTQ, whose tensors all have a column for each output."""
    parts = replace(parts, transposed=True)
    entry.with_type(int32)
    scales, zeros = parts[".scales"].with_type(*FLOATS), parts[".qzeros"].with_type(int32)
    if len(entry.shape) != 2 or len(scales.shape) != 2 or scales.shape[1] != parts.outputs:
        raise entry.misfit(f"config.json describes {list(parts.shape)}, with scales for each row")
    read = _awq if entry.shape[0] == parts.inputs else _gptq
    bits, read_codes, read_zeros = read(parts, entry, zeros)
    zeros.with_shape((scales.shape[0], math.ceil(parts.outputs * bits / 32)))
    layout = Layout(bits, WHOLE_ROW, scales.dtype)
    matrix = _scaled(parts, layout, read_codes, scales, parts.stated_blocks())
    return _reordered(parts, matrix.with_zeros(read_zeros, parts.outputs), ".g_idx")


def _awq(parts: Parts, codes: Entry, zeros: Entry) -> tuple[int, RowReader, RowReader]:
    codes.with_shape((parts.inputs, math.ceil(parts.outputs / 8)))
    return (
        4,
        lambda rows: unpack_awq_columns(codes.mapped(), rows),
        lambda rows: unpack_awq_columns(zeros.mapped(), rows),
    )


def _gptq(parts: Parts, codes: Entry, zeros: Entry) -> tuple[int, RowReader, RowReader]:
    bits = _bit_width(codes, codes.shape[0], parts.inputs, (2, 3, 4, 8))
    codes.with_shape((codes.shape[0], parts.outputs))
    if not (version := parts.quantization.gptq_version):
        raise LoadError(f"Tensor {codes.name} is GPTQ's, but config.json does not say so.")

    def read_codes(rows: Tensor) -> Tensor:
        return unpack_bits(take_columns(codes.mapped(), rows), bits, parts.inputs)

    def read_zeros(rows: Tensor) -> Tensor:
        words = zeros.mapped()
        # Version 1 subtracts its ones from whole words, so a zero of 0 borrows from its neighbour.
        # At 3 bits, codes cross words, and each wraps alone.
        if version == 1 and bits != 3:
            words = words + _GPTQ_ONES[bits]
        own = take_columns(unpack_bits(words, bits, parts.outputs), rows)
        return (own + 1) % 8 if version == 1 and bits == 3 else own

    return bits, read_codes, read_zeros


_READERS: dict[str, Callable[[Parts, Entry], StoredMatrix]] = {
    "_packed": _weight_packed,
    "_blocks": _blocks,
    ".qweight": _qweight,
    "": _weight,
}
