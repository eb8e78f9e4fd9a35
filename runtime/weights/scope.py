"""Describes the tensors whose names share a prefix. Nothing is read or downloaded yet."""

import math
from dataclasses import dataclass
from functools import partial

from runtime.weights.lazy import Lazy
from runtime.weights.source import Shape, Weights


@dataclass(frozen=True)
class Scope:
    weights: Weights
    prefix: str = ""

    def __truediv__(self, name: str | int) -> "Scope":
        return Scope(self.weights, f"{self.prefix}{name}.")

    def tensor(self, name: str, *shape: int) -> Lazy:
        return self._lazy(name, shape, 1, False)

    def stacked(self, name: str, *shape: int, transposed: bool = False) -> Lazy:
        """A tensor whose first axis is the expert, as all the experts' rows end to end.
        If it is `transposed`, each matrix is stored as [inputs, outputs].
        """
        return self._lazy(name, shape, 2, transposed)

    def shape(self, name: str) -> Shape | None:
        return self.weights.shape(self.prefix + name)

    def _lazy(self, name: str, shape: Shape, axes: int, transposed: bool) -> Lazy:
        name, rows = self.prefix + name, math.prod(shape[:axes])
        read = partial(self.weights.read, name, shape, axes, transposed)
        return Lazy((rows, *shape[axes:]), read, partial(self.weights.runs, name, shape, rows))
