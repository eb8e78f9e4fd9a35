"""The few operations that the decoder is written over. Each device implements them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from runtime.architecture import Architecture
from runtime.batch import Batch


@dataclass(frozen=True)
class Matrix:
    """A weight in whatever layout its operations want."""

    weight: Tensor
    bias: Tensor | None
    outputs: int


class Operations(ABC):
    """Activations are [rows, width]. The batch is the operations' own, set for each pass."""

    def __init__(self, architecture: Architecture, dtype: torch.dtype, device: torch.device):
        self.architecture = architecture
        self.dtype = dtype
        self.device = device
        self.cache = torch.empty(0)  # [pages, ...page_shape]

    @property
    @abstractmethod
    def page_shape(self) -> tuple[int, ...]: ...

    @abstractmethod
    def allocate_cache(self, pages: int) -> None: ...

    @abstractmethod
    def matrix(self, weight: Tensor, bias: Tensor | None = None) -> Matrix: ...

    def gated_matrix(self, weight: Tensor, bias: Tensor | None) -> Matrix:
        """For `gated`: the gate's rows, then as many rows that it multiplies."""
        return self.matrix(weight, bias)

    @abstractmethod
    def vector(self, weight: Tensor) -> Tensor: ...

    @abstractmethod
    def runner(self, forward: Callable[[], Tensor]) -> Callable[[Batch], Tensor]:
        """Makes `forward`, a chain of the operations below, into a function of the batch."""

    @abstractmethod
    def embed(self, table: Matrix) -> Tensor: ...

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

    def rotation(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Cosines and sines, [rows, head_size / 2] in float32."""
        model = self.architecture
        angles = torch.from_numpy(batch.positions)[:, None] * model.rope_frequencies
        return angles.cos() * model.rope_scale, angles.sin() * model.rope_scale
