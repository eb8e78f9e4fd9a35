"""The one form that every quantised format is read into, with no loss:

    weight = (value of the code - zero) * (scale * factor) - minimum * minimum factor

Each row is cut into groups, which have a scale, a zero and a minimum. Groups form blocks, which
have the two factors. All but codes and scales are optional. The arithmetic is float32.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

STRIP = 32  # inputs; kernels unpack this many codes of a row at a time
LARGEST_GROUP = 256
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


class Field(NamedTuple):
    dtype: torch.dtype
    inputs: int  # how many share one element


@dataclass(frozen=True)
class Layout:
    """Kernels are compiled for each of these. Its types may be int8, float16, bfloat16, float32,
    float8_e4m3fn or float8_e8m0fnu.
    """

    bits: int  # of a code, from 1 to 8
    group: int  # 16, or a multiple of STRIP up to LARGEST_GROUP
    scale_type: torch.dtype  # of minimums too
    zero: int = 0  # for every group, where codes are plain integers with no zeros of their own
    # Each code's value, if that is not the code itself. There are up to 16, and they must be int8
    # values times one power of two.
    table: tuple[float, ...] = ()
    is_fp8: bool = False  # whether codes are E4M3 floats
    has_zeros: bool = False  # whether each group has a zero of its own, as uint8
    has_minimums: bool = False
    block: int = 0  # a multiple of `group` and of STRIP, if there are factors
    factor_type: torch.dtype = torch.float16
    order: tuple[int, ...] = ()  # which input each column of codes multiplies, if not its own

    @property
    def fields(self) -> dict[str, Field]:
        """What a `Packed` has beside its codes."""
        scales, factors = Field(self.scale_type, self.group), Field(self.factor_type, self.block)
        fields = {"scales": scales}
        if self.has_zeros:
            fields["zeros"] = Field(torch.uint8, self.group)
        if self.has_minimums:
            fields["minimums"] = scales
        if self.block:
            fields["factors"] = factors
        if self.block and self.has_minimums:
            fields["minimum_factors"] = factors
        return fields

    @property
    def period(self) -> int:
        """The fewest inputs that are whole strips, groups and blocks."""
        return max(STRIP, self.group, self.block)

    @property
    def period_bytes(self) -> int:
        beside = (self.period // each.inputs * each.dtype.itemsize for each in self.fields.values())
        return self.period * self.bits // 8 + sum(beside)

    def row_bytes(self, inputs: int) -> int:
        return math.ceil(inputs / self.period) * self.period_bytes


@dataclass(frozen=True)
class Packed:
    """Some rows on their way to a device, which stores them more tightly."""

    layout: Layout
    codes: Tensor  # uint8 [rows, inputs], a byte for each
    fields: dict[str, Tensor]  # [rows, groups or blocks]; the last of those may be partial

    def __getitem__(self, rows: Tensor) -> "Packed":
        return self.map(lambda tensor: tensor.index_select(0, rows))

    def map(self, function: Callable[[Tensor], Tensor]) -> "Packed":
        fields = {name: function(tensor) for name, tensor in self.fields.items()}
        return Packed(self.layout, function(self.codes), fields)

    def in_whole_periods(self) -> "Packed":
        """Padded with zeros, and with its fields in the layout's order."""
        inputs = self.codes.shape[1] + -self.codes.shape[1] % self.layout.period

        def padded(tensor: Tensor, count: int) -> Tensor:
            if tensor.shape[1] == count:
                return tensor.contiguous()
            return torch.cat([tensor, tensor.new_zeros(len(tensor), count - tensor.shape[1])], 1)

        wanted = self.layout.fields.items()
        fields = {name: padded(self.fields[name], inputs // own.inputs) for name, own in wanted}
        return Packed(self.layout, padded(self.codes, inputs), fields)

    def unpack(self) -> Tensor:
        """In float32, with the columns in the order of the inputs."""
        layout, inputs = self.layout, self.codes.shape[1]

        def per_input(name: str, default: float) -> Tensor | float:
            if name not in self.fields:
                return default
            repeats = layout.fields[name].inputs
            return self.fields[name].float().repeat_interleave(repeats, dim=1)[:, :inputs]

        if layout.table:
            values = torch.tensor(layout.table, device=self.codes.device)[self.codes.int()]
        else:
            values = (self.codes.view(torch.float8_e4m3fn) if layout.is_fp8 else self.codes).float()
        values -= per_input("zeros", layout.zero)
        values *= per_input("scales", 1) * per_input("factors", 1)
        values -= per_input("minimums", 0) * per_input("minimum_factors", 1)
        return values[:, torch.tensor(layout.order).argsort()] if layout.order else values


def join(parts: Sequence[Packed]) -> Packed:
    """The rows of all these, which have one layout."""
    first = parts[0]
    fields = {name: torch.cat([part.fields[name] for part in parts]) for name in first.fields}
    return Packed(first.layout, torch.cat([part.codes for part in parts]), fields)


def unpacked(rows: Tensor | Packed) -> Tensor:
    return rows.unpack() if isinstance(rows, Packed) else rows
