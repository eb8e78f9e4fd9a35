"""The operations in plain torch: the reference for every kernel, and able to run on any device."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from runtime.batch import PAGE_SIZE, Batch
from runtime.operations import Heads, Matrix, Operations, Runner, quantize


class Rows(NamedTuple):
    """A batch, on the device."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    outputs: Tensor
    cos: Tensor
    sin: Tensor


def attention(
    queries: Tensor, keys: Tensor, values: Tensor, heads: Heads, bias: Tensor | None = None
) -> Tensor:
    """One sequence, whose last tokens the queries are. Each is [tokens, heads, size]."""
    at = torch.arange(len(keys), device=keys.device)
    distance = at[-len(queries) :, None] - at
    visible = (distance >= 0) & (distance < (heads.window or len(keys)))
    q, k, v = (x.transpose(0, 1) for x in (queries, keys, values))
    if not heads.softcap and heads.sinks is None and bias is None:
        mixed = functional.scaled_dot_product_attention(
            q[None], k[None], v[None], visible, scale=heads.scale, enable_gqa=True
        )
        return mixed[0].transpose(0, 1)
    k, v = (x.repeat_interleave(heads.group, dim=0) for x in (k, v))
    scores = (q @ k.mT).float() * heads.scale + (0 if bias is None else bias)
    if heads.softcap:
        scores = (scores / heads.softcap).tanh() * heads.softcap
    scores = scores.masked_fill(~visible, -math.inf)
    total = scores.logsumexp(dim=-1, keepdim=True)
    if heads.sinks is not None:
        total = total.logaddexp(heads.sinks.to(total)[:, None, None])
    return ((scores - total).exp().to(v.dtype) @ v).transpose(0, 1)


class TorchOperations(Operations):
    rows: Rows
    _batch: Batch

    def allocate_cache(self, pages: int) -> None:
        self.cache = torch.empty(pages, self.page_elements, dtype=self.dtype, device=self.device)

    def layer_cache(self, layer: int) -> Tensor:
        """[pages, keys or values, kv heads, PAGE_SIZE, head size]."""
        heads = self.geometry.layers[layer]
        shape = 2, heads.kv, PAGE_SIZE, heads.size
        return self.cache.narrow(1, self._layer_starts[layer], math.prod(shape)).unflatten(1, shape)

    def matrix(self, weight: Tensor, bias: Tensor | None = None, *, exact: bool = False) -> Matrix:
        bias = None if bias is None else self.vector(bias)
        if exact or not self.int8:
            return Matrix(self.vector(weight), bias, len(weight))
        rounded, scales = quantize(weight.to(self.device))
        return Matrix(rounded.contiguous(), bias, len(weight), scales)

    def vector(self, weight: Tensor) -> Tensor:
        return torch.empty(weight.shape, dtype=self.dtype, device=self.device).copy_(weight)

    def begin(self, batch: Batch) -> None:
        arrays = batch.tokens, batch.positions, batch.slots, batch.outputs
        tokens, positions, slots, outputs = map(self.upload, arrays)
        self.rows = Rows(tokens, positions, slots, outputs, *self.rotation(positions))
        self._batch = batch

    def upload(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device, non_blocking=True)

    def runner(self, forward: Callable[[], Tensor]) -> Runner:
        def run(batch: Batch) -> Tensor:
            self.begin(batch)
            return forward().float()

        return run

    def embed(self, table: Matrix, width: int) -> Tensor:
        return table.weight[self.rows.tokens]

    def norm(self, hidden: Tensor, weight: Tensor) -> Tensor:
        normed = functional.rms_norm(hidden.float(), weight.shape, eps=self.geometry.norm_epsilon)
        return (weight * normed).to(hidden.dtype)

    def linear(self, x: Tensor, matrix: Matrix, add_to: Tensor | None = None) -> Tensor:
        weight = matrix.weight
        if matrix.scales is not None:
            weight = (weight * matrix.scales[:, None]).to(self.dtype)
        if add_to is not None and matrix.bias is None:
            return add_to.addmm_(x, weight.T)
        product = functional.linear(x, weight, matrix.bias)
        return product if add_to is None else add_to.add_(product)

    def gated(self, x: Tensor, matrix: Matrix) -> Tensor:
        gate, up = self.linear(x, matrix).chunk(2, dim=-1)
        return functional.silu(gate) * up

    def rotate_and_store(self, qkv: Tensor, layer: int, head_norms: Tensor | None) -> Tensor:
        heads, slots = self.geometry.layers[layer], self.rows.slots
        parts = qkv.unflatten(1, (-1, heads.size)).split([heads.queries, heads.kv, heads.kv], dim=1)
        queries, keys, values = parts
        if head_norms is not None:
            queries, keys = self.norm(queries, head_norms[0]), self.norm(keys, head_norms[1])
        for half, stored in enumerate((self._rotate(keys), values)):
            self.layer_cache(layer)[:, half][slots // PAGE_SIZE, :, slots % PAGE_SIZE] = stored
        return self._rotate(queries)

    def attend(self, queries: Tensor, layer: int) -> Tensor:
        heads, cache = self.geometry.layers[layer], self.layer_cache(layer)
        mixed = torch.empty_like(queries)
        for span, rows in self._batch.rows_by_span():
            at = torch.arange(int(self._batch.positions[rows.stop - 1]) + 1, device=self.device)
            pages = self.upload(self._batch.page_tables[span])[at // PAGE_SIZE]
            keys, values = (cache[:, half][pages, :, at % PAGE_SIZE] for half in (0, 1))
            mixed[rows] = attention(queries[rows], keys, values, heads)
        return mixed.flatten(1)

    def keep_outputs(self, x: Tensor) -> Tensor:
        return x[self.rows.outputs]

    def _rotate(self, heads: Tensor) -> Tensor:
        cos, sin = self.rows.cos[:, None], self.rows.sin[:, None]
        if not cos.numel():
            return heads
        first, second = heads.chunk(2, dim=-1)
        turned = first * cos - second * sin, second * cos + first * sin
        return torch.cat(turned, dim=-1).to(self.dtype)
