"""The linear layer. Checkpoints mix formats, so one layer may be several matrices."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor

from runtime.geometry import IDENTITY, Activation
from runtime.operations import Matrix, Operations, Precision, Routes, Rows
from runtime.weights.lazy import Lazy, concatenate, constant
from runtime.weights.rounding import LAYOUTS, rounded


class Role(Enum):
    LAYER = auto()
    HEAD = auto()  # It is rounded less than a layer.
    TABLE = auto()  # So is this. Its rows are looked up, so it must be one matrix.
    ROUTER = auto()  # A small error would change a choice, so it is never packed.


class _Part(NamedTuple):
    matrix: Matrix
    order: Tensor | None  # of the inputs


@dataclass(eq=False)
class Linear:
    weight: Lazy  # [experts * outputs, inputs]
    bias: Lazy | None = None
    scale: float = 1.0
    gate: Activation | None = None  # If it is set, the first half of the outputs gates the second.
    experts: int = 1
    role: Role = Role.LAYER
    heads: int = 1  # Each has a matrix, as experts do, for its own part of the inputs and outputs.

    @property
    def parameters(self) -> int:
        return math.prod(self.weight.shape)

    @property
    def matrix(self) -> Matrix:
        """A table's or a router's."""
        (part,) = self._parts
        return part.matrix

    def stored(self, precision: Precision) -> list[Lazy]:
        """The weights of its matrices."""
        return [weight.as_stored() for weight, _ in self._split(precision)]

    def nbytes(self, precision: Precision) -> int:
        total = 0
        for weight in self.stored(precision):
            (rows, inputs), layout = weight.shape, weight.layout
            total += rows * (
                layout.row_bytes(inputs) if layout else inputs * precision.dtype.itemsize
            )
        return total

    def take(self, order: Tensor) -> "Linear":
        """These outputs, in this order."""
        return replace(
            self, weight=self.weight.take(order), bias=self.bias and self.bias.take(order)
        )

    def load(self, ops: Operations) -> None:
        parts = self._split(ops.precision)
        gate = self.gate if len(parts) == 1 else None
        stacked = self.experts * self.heads
        self._parts: list[_Part] = []
        for weight, bias in parts:
            own = weight.layout.order if weight.layout else ()
            order = [head * len(own) + at for head in range(self.heads) for at in own]
            biases = bias.whole() if bias else None
            matrix = ops.matrix(weight.as_stored(), biases, experts=stacked, gate=gate)
            self._parts.append(_Part(matrix, ops.indices(order) if order else None))

    def share(self, other: "Linear") -> None:
        """Uses the weights that another has loaded."""
        self._parts = other._parts

    def __call__(
        self, ops: Operations, x: Rows, add_to: Rows = None, routes: Routes = None
    ) -> Rows:
        def product(part: _Part, scale: float = 1.0, add_to: Rows = None) -> Rows:
            inputs = x if part.order is None else ops.select(x, part.order)
            if self.heads > 1:
                return ops.linear_by_head(inputs, part.matrix)
            return ops.linear(inputs, part.matrix, scale=scale, add_to=add_to, routes=routes)

        if len(self._parts) == 1:
            return product(self._parts[0], self.scale, add_to)
        result = ops.concatenate([product(part) for part in self._parts])
        if self.gate:
            gates, values = ops.split(result, [self.weight.shape[0] // self.experts // 2] * 2)
            return ops.activate(gates, self.gate, times=values, scale=self.scale, add_to=add_to)
        if self.scale == 1 and add_to is None:
            return result
        return ops.activate(result, IDENTITY, scale=self.scale, in_place=True, add_to=add_to)

    def _split(self, precision: Precision) -> list[tuple[Lazy, Lazy | None]]:
        """The weight and bias of each run of outputs that has a layout of its own."""
        if self.role is Role.ROUTER:
            return [(self.weight.unpacked(), self.bias)]
        parts = [(each.weight, each.bias) for each in self._by_layout()]
        if not precision.rounding:
            return parts
        for_layers, for_tables = LAYOUTS[precision.rounding]
        layout = for_layers if self.role is Role.LAYER else for_tables
        return [(rounded(weight, layout), bias) for weight, bias in parts]

    def _by_layout(self) -> list["Linear"]:
        runs, layout = self.weight.runs, self.weight.layout
        if len(runs) == 1 and not (self.role is Role.TABLE and layout and layout.order):
            return [self]
        # Every expert must be cut alike. Heads cannot be cut, nor a table cut or reordered.
        one_experts_runs = runs[: len(runs) // self.experts]
        if self.role is Role.TABLE or self.heads > 1 or runs != one_experts_runs * self.experts:
            return [replace(self, weight=self.weight.unpacked())]
        rows = torch.arange(self.weight.shape[0]).view(self.experts, -1)
        cuts = rows.split([run.rows for run in one_experts_runs], dim=1)
        return [self.take(own.flatten()) for own in cuts]


def fuse(parts: Sequence[Linear], gate: Activation | None = None) -> Linear:
    """One linear layer with the outputs of all these, which must have the same input."""
    biases = [part.bias or constant(0, part.weight.shape[0]) for part in parts]
    bias = concatenate(biases) if any(part.bias for part in parts) else None
    return Linear(concatenate([part.weight for part in parts]), bias, gate=gate)
