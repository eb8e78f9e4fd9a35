"""Describes the tensors whose names share a prefix. Nothing is read or downloaded yet."""

import math
from dataclasses import dataclass
from functools import partial

from runtime.weights.checkpoint import Weights
from runtime.weights.lazy import Lazy


@dataclass(frozen=True)
class Scope:
    weights: Weights
    prefix: str = ""

    def __truediv__(self, name: str | int) -> "Scope":
        return Scope(self.weights, f"{self.prefix}{name}.")

    def tensor(self, name: str, *shape: int) -> Lazy:
        return Lazy(shape, partial(self.weights.read, self.prefix + name, shape, 1, False))

    def stacked(self, name: str, *shape: int, transposed: bool = False) -> Lazy:
        """A tensor whose first axis is the expert, as all the experts' rows end to end.
        If it is `transposed`, each matrix is stored as [inputs, outputs].
        """
        read = partial(self.weights.read, self.prefix + name, shape, 2, transposed)
        return Lazy((math.prod(shape[:2]), *shape[2:]), read)

    def shape(self, name: str) -> tuple[int, ...] | None:
        """The stored shape, if there is such a tensor. Asking this downloads the checkpoint."""
        return self.weights.shape(self.prefix + name)
