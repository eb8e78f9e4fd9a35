"""The parts of a layer that hold weights. Each knows its size before it is loaded."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, is_dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from runtime.geometry import Activation
from runtime.operations import Operations, Routes, Rows
from runtime.weights.lazy import Lazy, concatenate, constant

Part = TypeVar("Part")


@dataclass(eq=False)
class Linear:
    weight: Lazy  # [experts * outputs, inputs]
    bias: Lazy | None = None
    scale: float = 1.0
    gate: Activation | None = None  # If it is set, the first half of the outputs gates the second.
    experts: int = 1
    exact: bool = False  # never quantised

    @property
    def parameters(self) -> int:
        return math.prod(self.weight.shape)

    def nbytes(self, ops: Operations) -> int:
        return self.parameters * (1 if ops.int8 and not self.exact else ops.dtype.itemsize)

    def take(self, order: Tensor) -> "Linear":
        """These outputs, in this order."""
        return replace(
            self, weight=self.weight.take(order), bias=self.bias and self.bias.take(order)
        )

    def load(self, ops: Operations) -> None:
        bias = self.bias.whole() if self.bias else None
        self.matrix = ops.matrix(
            self.weight, bias, experts=self.experts, gate=self.gate, exact=self.exact
        )

    def __call__(
        self, ops: Operations, x: Rows, add_to: Rows = None, routes: Routes = None
    ) -> Rows:
        return ops.linear(x, self.matrix, scale=self.scale, add_to=add_to, routes=routes)


def fuse(parts: Sequence[Linear], gate: Activation | None = None) -> Linear:
    """One linear layer with the outputs of all these, which must have the same input."""
    biases = [part.bias or constant(0, part.weight.shape[0]) for part in parts]
    bias = concatenate(biases) if any(part.bias for part in parts) else None
    return Linear(concatenate([part.weight for part in parts]), bias, gate=gate)


@dataclass(eq=False)
class Vectors:
    """A few vectors of one length, which are loaded as the rows of one tensor."""

    rows: Sequence[Lazy]

    def load(self, ops: Operations) -> None:
        self.tensor = ops.vector(torch.stack([row.whole().float().cpu() for row in self.rows]))


@dataclass(eq=False)
class Norm:
    weight: Lazy
    epsilon: float
    groups: int = 1

    def load(self, ops: Operations) -> None:
        self._weight = ops.vector(self.weight.whole())

    def __call__(
        self, ops: Operations, x: Rows, add_to: Rows = None, in_place: bool = False
    ) -> Rows:
        return ops.norm(
            x, self._weight, self.epsilon, groups=self.groups, in_place=in_place, add_to=add_to
        )


@dataclass(eq=False)
class Scalar:
    source: Lazy

    def load(self, ops: Operations) -> None:
        self.value = float(self.source.whole())


def find(root: object, kind: type[Part] | tuple[type[Part], ...]) -> list[Part]:
    """Each part of this kind in a tree of dataclasses and lists, once, in order."""

    def walk(node: object) -> Iterator[Part]:
        if isinstance(node, kind):
            yield node
        elif isinstance(node, list | tuple):
            for child in node:
                yield from walk(child)
        elif is_dataclass(node):
            yield from walk(list(vars(node).values()))

    return list(dict.fromkeys(walk(root)))
