"""The few operations that layers are written over. Each device implements them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

from runtime.batch import PAGE_SIZE, Batch
from runtime.geometry import Activation, Convolution, Geometry, Heads, Recurrence, Routing
from runtime.int8_cache import SCALE_BYTES, hadamard_size
from runtime.paging import PageLayout
from runtime.weights.lazy import Lazy
from runtime.weights.packed import Layout

Runner = Callable[[Batch], Tensor]
Rows: TypeAlias = Any  # [rows, width], in a form that only the operations may look into
Routes: TypeAlias = Any  # which rows go to which experts
Owner = TypeVar("Owner")


@dataclass(frozen=True)
class Precision:
    dtype: torch.dtype
    rounding: str | None = None  # of the weights of linear layers; see `rounding.LAYOUTS`
    int8_cache: bool = False

    @property
    def cache_dtype(self) -> torch.dtype:
        return torch.int8 if self.int8_cache else self.dtype


@dataclass(frozen=True)
class Matrix:
    """A weight in whatever layout its operations want."""

    weight: Tensor
    bias: Tensor | None
    layout: Layout | None  # if it is packed
    inputs: int
    outputs: int  # of one expert, before any gating
    experts: int
    gate: Activation | None  # If it is set, the first half of the outputs gates the second.
    fields: dict[str, Tensor] = field(default_factory=dict)  # those that are not within `weight`


class HeadNorms(NamedTuple):
    weights: Tensor  # [1 to 3, head size], for queries, then keys, then values
    epsilon: float


class Rotation(NamedTuple):
    """Each is float32. The cosines and sines of all the model's ropes lie side by side."""

    cos: Tensor
    sin: Tensor
    query_scales: Tensor | None


def _end_to_end(
    owners: Iterable[Owner], size: Callable[[Owner], int]
) -> tuple[dict[Owner, int], int]:
    """Where each owner's part starts, and the size of them all."""
    distinct = list(dict.fromkeys(owners))
    *starts, total = accumulate(map(size, distinct), initial=0)
    return dict(zip(distinct, starts, strict=True)), total


class Operations(ABC):
    """Rows are those of the batch given to `begin` or to a runner.

    An operation with `add_to` adds its result to that, and one with `in_place` overwrites its
    input. Other results of `norm` and `activate` may be rounded, as for a linear layer's input.
    """

    def __init__(self, geometry: Geometry, precision: Precision, device: torch.device) -> None:
        self.geometry = geometry
        self.dtype = precision.dtype
        self.precision = precision
        self.device = device
        self.has_graphs = False  # whether a pass has been replayed from a CUDA graph
        self.cache = torch.empty(0)  # [pages, layout.elements]
        self.rings = torch.empty(0)  # [slots, ring_elements]
        self.states = torch.empty(0)  # [slots, state_elements], in float32

        self.layout = PageLayout(
            geometry.attention, lambda heads: heads.kv * self._head_elements(heads)
        )
        with_rings: list[Convolution | Recurrence] = [*geometry.convolutions, *geometry.recurrences]
        self._ring_starts, self.ring_elements = _end_to_end(
            with_rings, lambda owner: math.prod(owner.ring_shape)
        )
        self._state_starts, self.state_elements = _end_to_end(
            geometry.recurrences, lambda own: own.heads * own.key_size * self._state_columns(own)
        )
        self._rope_starts, _ = _end_to_end(
            (heads.rope for heads in geometry.attention if heads.rope),
            lambda rope: len(rope.frequencies),
        )
        ropes = list(self._rope_starts)
        frequencies = [frequency for rope in ropes for frequency in rope.frequencies]
        scales = [rope.scale for rope in ropes for _ in rope.frequencies]
        self._frequencies, self._rope_scales = torch.tensor([frequencies, scales], device=device)

    def _stored_values(self, heads: Heads) -> int:
        """How many elements of a page one head's value takes."""
        return heads.value_size

    def _head_elements(self, heads: Heads) -> int:
        """How many elements of a page one kv head takes, with any scales."""
        scales = 2 * SCALE_BYTES if self.precision.int8_cache else 0
        return PAGE_SIZE * (heads.size + self._stored_values(heads) + scales)

    def _hadamard_size(self, heads: Heads) -> int:
        """Of the transform of queries and keys; see `int8_cache`. One of size 1 changes nothing."""
        return hadamard_size(heads.size) if self.precision.int8_cache else 1

    def _state_columns(self, recurrence: Recurrence) -> int:
        return recurrence.value_size

    @property
    def _ring_dtype(self) -> torch.dtype:
        return self.dtype

    @property
    def layout_name(self) -> str:
        """It differs between any two kinds of operations that lay a page out differently."""
        return type(self).__name__

    @property
    def page_bytes(self) -> int:
        return self.layout.elements * self.precision.cache_dtype.itemsize

    @property
    def slot_bytes(self) -> int:
        return self.ring_elements * self._ring_dtype.itemsize + self.state_elements * 4

    def allocate_cache(self, pages: int, slots: int = 0) -> None:
        """Runners made before this are void."""
        self.cache = self._allocate(pages, self.layout.elements, self.precision.cache_dtype)
        self.rings = self._allocate(slots, self.ring_elements, self._ring_dtype)
        self.states = self._allocate(slots, self.state_elements, torch.float32)

    def copy_state(self, source: int, target: int) -> None:
        self.rings[target] = self.rings[source]
        self.states[target] = self.states[source]

    def rotation(self, positions: Tensor) -> Rotation:
        angles, query_scale = positions[:, None] * self._frequencies, self.geometry.query_scale
        return Rotation(
            angles.cos() * self._rope_scales,
            angles.sin() * self._rope_scales,
            query_scale(positions) if query_scale else None,
        )

    @abstractmethod
    def _allocate(self, count: int, elements: int, dtype: torch.dtype) -> Tensor: ...

    @abstractmethod
    def matrix(
        self,
        weight: Lazy,
        bias: Tensor | None = None,
        *,
        experts: int = 1,
        gate: Activation | None = None,
    ) -> Matrix:
        """`weight` is [experts * outputs, inputs]. If it has a layout, it stays packed, and its
        `order` is left to the caller.
        """

    @abstractmethod
    def vector(self, weight: Tensor) -> Tensor:
        """Any small tensor, kept in float32."""

    def indices(self, numbers: Sequence[int]) -> Tensor:
        return torch.tensor(numbers, device=self.device)

    @abstractmethod
    def begin(self, batch: Batch) -> None: ...

    @abstractmethod
    def runner(self, forward: Callable[[], Rows]) -> Runner:
        """Makes `forward`, a chain of only the operations below, a function of a batch."""

    @abstractmethod
    def embed(
        self, table: Matrix, columns: range, scale: float = 1.0, add_to: Rows = None
    ) -> Rows: ...

    @abstractmethod
    def split(self, x: Rows, widths: Sequence[int]) -> Sequence[Rows]:
        """Views of neighbouring columns."""

    @abstractmethod
    def concatenate(self, parts: Sequence[Rows]) -> Rows:
        """Their columns, side by side."""

    @abstractmethod
    def select(self, x: Rows, columns: Tensor) -> Rows:
        """These columns, in this order. They come from `indices`."""

    @abstractmethod
    def keep_outputs(self, x: Rows) -> Rows:
        """Drops the rows that need no logits, for the rest of the pass."""

    @abstractmethod
    def norm(
        self,
        x: Rows,
        weight: Tensor,
        epsilon: float,
        *,
        groups: int = 1,
        in_place: bool = False,
        add_to: Rows = None,
    ) -> Rows:
        """RMS normalisation, of each of `groups` equal parts of a row."""

    @abstractmethod
    def activate(
        self,
        x: Rows,
        activation: Activation,
        *,
        times: Rows = None,
        scale: float = 1.0,
        in_place: bool = False,
        add_to: Rows = None,
    ) -> Rows:
        """activation(x) * times * scale. `x` may be one column, which then gates all of `times`."""

    @abstractmethod
    def linear(
        self,
        x: Rows,
        matrix: Matrix,
        *,
        scale: float = 1.0,
        add_to: Rows = None,
        routes: Routes = None,
    ) -> Rows:
        """With `routes`, the result has a row for each choice of an expert, as `x` may."""

    @abstractmethod
    def linear_by_head(self, x: Rows, matrix: Matrix) -> Rows:
        """Each of the matrix's experts is a head, which has its own part of the columns of `x` and
        of the result. The matrix has no bias and no gate.
        """

    @abstractmethod
    def rotate_and_store(
        self,
        heads: Heads,
        queries: Rows,
        keys: Rows = None,
        values: Rows = None,
        *,
        norms: HeadNorms | None = None,
    ) -> Rows:
        """Puts the rotated keys and the values in the cache, and returns the rotated queries."""

    @abstractmethod
    def attend(
        self, heads: Heads, queries: Rows, sinks: Tensor | None = None, latent_queries: Rows = None
    ) -> Rows:
        """`queries` come from `rotate_and_store`. If the heads are latent, `latent_queries` has the
        part of each query that multiplies the values.
        """

    @abstractmethod
    def convolve(self, x: Rows, convolution: Convolution, filters: Tensor) -> Rows:
        """`filters` is [taps + 1, channels]: the oldest tap first, and the bias last."""

    @abstractmethod
    def recur(self, x: Rows, recurrence: Recurrence, parameters: Tensor) -> Rows:
        """`parameters` is [3, heads]: rates, step biases and skips."""

    @abstractmethod
    def choose(
        self, x: Rows, router: Matrix, routing: Routing, parameters: Tensor
    ) -> tuple[Rows, Rows]:
        """Each row's experts, and their weights. `parameters` is [2, experts]: a bias that affects
        only the choice, and a factor for the weight.
        """

    @abstractmethod
    def group(self, choices: Rows, count: int) -> Routes:
        """Groups rows by expert, of `count`, so that a linear layer reads each one once."""

    @abstractmethod
    def combine(self, x: Rows, weights: Rows, routes: Routes, add_to: Rows = None) -> Rows:
        """The weighted sum of each row's experts' results."""

    def at_once(self, chain: Callable[..., Rows], *inputs: Tensor) -> Tensor:
        """Runs a few operations on ordinary tensors, for models that are not written over them.
        A chain may be recorded, so pass the same object each time.
        """
        result: Tensor = chain(*(x.contiguous() for x in inputs))
        return result
