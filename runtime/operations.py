"""The few operations that models are written over. Each device implements them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from runtime.batch import PAGE_SIZE, Batch

Runner = Callable[[Batch], Tensor]


@dataclass(frozen=True, eq=False)
class Heads:
    """One layer's attention."""

    queries: int
    kv: int
    size: int
    scale: float
    window: int | None = None  # how many tokens a query sees
    softcap: float = 0.0
    sinks: Tensor | None = None  # [queries]: for each head, a score that attends to nothing

    @property
    def group(self) -> int:
        return self.queries // self.kv


@dataclass(frozen=True, eq=False)
class Geometry:
    """What operations need to know of a model."""

    layers: tuple[Heads, ...]
    rope_frequencies: Tensor  # [head size / 2]; empty if queries and keys come already rotated
    rope_scale: float = 1.0
    norm_epsilon: float = 0.0


@dataclass(frozen=True)
class Precision:
    dtype: torch.dtype
    int8: bool = False  # for the weights of linear layers


@dataclass(frozen=True)
class Matrix:
    """A weight in whatever layout its operations want."""

    weight: Tensor
    bias: Tensor | None
    outputs: int
    scales: Tensor | None = None  # for each output, if the weight is int8


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Rounds each row to int8, and returns it with its scale."""
    scales = (weight.abs().amax(dim=1).float() / 127).clamp_(min=1e-30)
    return (weight / scales[:, None]).round_().to(torch.int8), scales


class Operations(ABC):
    """Activations are [rows, width]. Rows are those of the batch given to `begin` or a runner."""

    def __init__(self, geometry: Geometry, precision: Precision, device: torch.device) -> None:
        self.geometry = geometry
        self.dtype = precision.dtype
        self.int8 = precision.int8
        self.device = device
        self.has_graphs = False  # whether a pass has been replayed from a CUDA graph
        self.cache = torch.empty(0)  # [pages, page_elements]
        sizes = (PAGE_SIZE * heads.kv * self._cached_width(heads) for heads in geometry.layers)
        *self._layer_starts, self.page_elements = accumulate(sizes, initial=0)
        self._frequencies = geometry.rope_frequencies.to(device)

    def _cached_width(self, heads: Heads) -> int:
        """Elements for one token's key and value in one head."""
        return 2 * heads.size

    def rotation(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Cosines and sines, [rows, head size / 2] in float32."""
        angles, scale = positions[:, None] * self._frequencies, self.geometry.rope_scale
        return angles.cos() * scale, angles.sin() * scale

    @abstractmethod
    def allocate_cache(self, pages: int) -> None:
        """Runners made before this are void."""

    @abstractmethod
    def matrix(self, weight: Tensor, bias: Tensor | None = None, *, exact: bool = False) -> Matrix:
        """An `exact` one is never quantised."""

    def gated_matrix(self, weight: Tensor, bias: Tensor | None) -> Matrix:
        """For `gated`: the gate's rows, then as many rows that it multiplies."""
        return self.matrix(weight, bias)

    @abstractmethod
    def vector(self, weight: Tensor) -> Tensor: ...

    @abstractmethod
    def begin(self, batch: Batch) -> None: ...

    @abstractmethod
    def runner(self, forward: Callable[[], Tensor]) -> Runner:
        """Makes `forward`, a chain of only the operations below, a function of a batch."""

    @abstractmethod
    def embed(self, table: Matrix, width: int) -> Tensor: ...

    @abstractmethod
    def norm(self, hidden: Tensor, weight: Tensor) -> Tensor: ...

    @abstractmethod
    def linear(self, x: Tensor, matrix: Matrix, add_to: Tensor | None = None) -> Tensor: ...

    @abstractmethod
    def gated(self, x: Tensor, matrix: Matrix) -> Tensor:
        """silu(x @ gate) * (x @ up)."""

    @abstractmethod
    def rotate_and_store(self, qkv: Tensor, layer: int, head_norms: Tensor | None) -> Tensor:
        """Puts the rotated keys and the values in the cache, and returns the rotated queries."""

    @abstractmethod
    def attend(self, queries: Tensor, layer: int) -> Tensor: ...

    @abstractmethod
    def keep_outputs(self, x: Tensor) -> Tensor:
        """Drops the rows that need no logits."""

    def at_once(self, chain: Callable[[Tensor], Tensor], x: Tensor, *, product: bool) -> Tensor:
        """Runs a few operations on an ordinary tensor, for models that are not written over them.
        `product` says that the chain is a linear layer, whose rows need not be the batch's.
        """
        return chain(x)

    def product(self, matrix: Matrix, x: Tensor) -> Tensor:
        """A linear layer on an ordinary tensor of any shape."""
        rows = x.flatten(0, -2).contiguous()
        flat = self.at_once(lambda staged: self.linear(staged, matrix), rows, product=True)
        return flat.unflatten(0, x.shape[:-1])

    def experts(self, weights: Tensor, biases: Tensor | None) -> Any:
        """A linear layer for each expert, for `routed`. `weights` is [experts, outputs, inputs]."""
        return [
            self.matrix(w, None if biases is None else biases[i]) for i, w in enumerate(weights)
        ]

    def route(self, choices: Tensor, experts: int) -> Any:
        """Groups rows by expert, for `routed`. `choices` has each row's expert."""
        return {e: torch.where(choices == e)[0] for e in choices.unique().tolist()}

    def routed(self, x: Tensor, experts: Any, routes: Any, repeats: int) -> Tensor:
        """Repeats each row of an ordinary tensor, and puts each copy through its own expert."""
        out = x.new_empty(len(x) * repeats, experts[0].outputs)
        for expert, rows in routes.items():
            out[rows] = self.product(experts[expert], x[rows // repeats])
        return out
