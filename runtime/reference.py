"""The operations in plain torch: the reference for every kernel, and able to run on any device."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from runtime.batch import PAGE_SIZE, Batch
from runtime.operations import Matrix, Operations


class _Context(NamedTuple):
    """What one span attends to."""

    rows: slice
    pages: Tensor  # [length], the page of each position
    offsets: Tensor  # [length]
    distance: Tensor  # [rows, length], from each key to each query


class _Pass(NamedTuple):
    """A batch, on the device."""

    tokens: Tensor
    slots: Tensor
    outputs: Tensor
    cos: Tensor
    sin: Tensor
    contexts: list[_Context]


class TorchOperations(Operations):
    _pass: _Pass

    @property
    def page_shape(self) -> tuple[int, ...]:
        model = self.architecture
        return model.layers, 2, PAGE_SIZE, model.kv_heads, model.head_size

    def allocate_cache(self, pages: int) -> None:
        self.cache = torch.empty(pages, *self.page_shape, dtype=self.dtype, device=self.device)

    def matrix(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        return Matrix(self.vector(weight), None if bias is None else self.vector(bias), len(weight))

    def vector(self, weight: Tensor) -> Tensor:
        return weight.to(self.device, self.dtype, copy=True)

    def runner(self, forward: Callable[[], Tensor]) -> Callable[[Batch], Tensor]:
        def run(batch: Batch) -> Tensor:
            indices = map(self._upload, (batch.tokens, batch.slots, batch.outputs))
            cos, sin = (self.vector(half).repeat(1, 2)[:, None] for half in self.rotation(batch))
            tokens, slots, outputs = indices
            self._pass = _Pass(tokens, slots, outputs, cos, sin, self._contexts(batch))
            return forward().float()

        return run

    def embed(self, table: Matrix) -> Tensor:
        return table.weight[self._pass.tokens]

    def norm(self, hidden: Tensor, weight: Tensor) -> Tensor:
        epsilon = self.architecture.norm_epsilon
        return weight * functional.rms_norm(hidden.float(), weight.shape, eps=epsilon).to(
            self.dtype
        )

    def linear(self, x: Tensor, matrix: Matrix, add_to: Tensor | None = None) -> Tensor:
        product = functional.linear(x, matrix.weight, matrix.bias)
        return product if add_to is None else add_to + product

    def gated(self, x: Tensor, matrix: Matrix) -> Tensor:
        gate, up = self.linear(x, matrix).chunk(2, dim=-1)
        return functional.silu(gate) * up

    def rotate_and_store(self, qkv: Tensor, layer: int, head_norms: Tensor | None) -> Tensor:
        model = self.architecture
        heads = qkv.view(len(qkv), -1, model.head_size)
        queries, keys, values = heads.split([model.heads, model.kv_heads, model.kv_heads], dim=1)
        if head_norms is not None:
            queries, keys = self.norm(queries, head_norms[0]), self.norm(keys, head_norms[1])
        pages, offsets = self._pass.slots // PAGE_SIZE, self._pass.slots % PAGE_SIZE
        self.cache[:, layer, 0][pages, offsets] = self._rotate(keys)
        self.cache[:, layer, 1][pages, offsets] = values
        return self._rotate(queries)

    def attend(self, queries: Tensor, layer: int) -> Tensor:
        window = self.architecture.windows[layer]
        mixed = torch.empty_like(queries)
        for rows, pages, offsets, distance in self._pass.contexts:
            visible = distance >= 0 if window is None else (distance >= 0) & (distance < window)
            keys, values = (self.cache[:, layer, half][pages, offsets] for half in (0, 1))
            q, k, v = (x.transpose(0, 1)[None] for x in (queries[rows], keys, values))
            heads = functional.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
            mixed[rows] = heads[0].transpose(0, 1)
        return mixed.flatten(1)

    def keep_outputs(self, x: Tensor) -> Tensor:
        return x[self._pass.outputs]

    def _rotate(self, heads: Tensor) -> Tensor:
        first, second = heads.chunk(2, dim=-1)
        return heads * self._pass.cos + torch.cat([-second, first], dim=-1) * self._pass.sin

    def _contexts(self, batch: Batch) -> list[_Context]:
        contexts = []
        tables, positions = self._upload(batch.page_tables), self._upload(batch.positions)
        for span, table in enumerate(tables):
            first, last = np.flatnonzero(batch.spans == span)[[0, -1]].tolist()
            rows = slice(first, last + 1)
            keys = torch.arange(int(batch.positions[last]) + 1, device=self.device)
            distance = positions[rows, None] - keys
            contexts.append(_Context(rows, table[keys // PAGE_SIZE], keys % PAGE_SIZE, distance))
        return contexts

    def _upload(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)
