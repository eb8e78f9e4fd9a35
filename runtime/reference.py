"""The operations in plain torch: the reference for every kernel, and able to run on any device."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from runtime import formulas, int8_cache
from runtime.batch import PAGE_SIZE, Batch
from runtime.geometry import Activation, Convolution, Heads, Recurrence, Routing
from runtime.operations import HeadNorms, Matrix, Operations, Rotation, Routes, Runner
from runtime.weights.lazy import Lazy, chunks
from runtime.weights.packed import Packed
from runtime.weights.planes import from_planes, to_planes


class DeviceBatch(NamedTuple):
    tokens: Tensor
    positions: Tensor
    slots: Tensor
    outputs: Tensor
    rotation: Rotation


class _Extent(NamedTuple):
    rows: slice
    start: int
    state: int
    replayed: int
    revocable: int


class PagedVectors(NamedTuple):
    """One layer's keys, or its values."""

    elements: Tensor  # [pages, kv heads, PAGE_SIZE, size]
    scales: Tensor | None  # [pages, kv heads, PAGE_SIZE], if the elements are int8

    def write(self, pages: Tensor, offsets: Tensor, x: Tensor) -> None:
        if self.scales is not None:
            x, self.scales[pages, :, offsets] = int8_cache.encode(x)
        self.elements[pages, :, offsets] = x.to(self.elements.dtype)

    def read(self, pages: Tensor, offsets: Tensor) -> Tensor:
        found = self.elements[pages, :, offsets]
        if self.scales is None:
            return found
        return int8_cache.decode(found, self.scales[pages, :, offsets])


def _deliver(result: Tensor, x: Tensor, in_place: bool, add_to: Tensor | None) -> Tensor:
    if add_to is not None:
        return add_to.add_(result)
    return x.copy_(result) if in_place else result.to(x.dtype)


class TorchOperations(Operations):
    rows: DeviceBatch
    _batch: Batch
    _outputs_only = False

    def _allocate(self, count: int, elements: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(count, elements, dtype=dtype, device=self.device)

    def matrix(
        self,
        weight: Lazy,
        bias: Tensor | None = None,
        *,
        experts: int = 1,
        gate: Activation | None = None,
    ) -> Matrix:
        """A packed one has each row's planes end to end, and its fields apart."""
        (count, inputs), stored = weight.shape, dict[str, Tensor]()
        for rows in chunks(count, weight.shape):
            for name, part in self._parts_to_store(weight, rows).items():
                if name not in stored:
                    stored[name] = self._allocate(count, part.shape[1], part.dtype)
                stored[name][int(rows[0]) : int(rows[-1]) + 1] = part
        bias = None if bias is None else bias.to(self.device, self.dtype, copy=True)
        if weight.layout and weight.layout.table:
            stored["table"] = self.vector(torch.tensor(weight.layout.table))
        values = stored.pop("weight")
        return Matrix(values, bias, weight.layout, inputs, count // experts, experts, gate, stored)

    def _parts_to_store(self, weight: Lazy, rows: Tensor) -> dict[str, Tensor]:
        if not weight.layout:
            return {"weight": weight[rows].to(self.device).to(self.dtype)}
        own = weight.packed(rows).map(lambda tensor: tensor.to(self.device)).in_whole_periods()
        return {"weight": torch.cat(to_planes(own.codes, own.layout.bits), dim=1), **own.fields}

    def _rows_of(self, matrix: Matrix, rows: Tensor | slice, columns: range) -> Tensor:
        wanted = slice(columns.start, columns.stop)
        if not matrix.layout:
            return matrix.weight[:, wanted][rows]
        codes = from_planes(matrix.weight[rows], matrix.layout.bits)[:, : matrix.inputs]
        fields = {name: matrix.fields[name][rows] for name in matrix.layout.fields}
        return Packed(matrix.layout, codes, fields).unpack()[:, wanted].to(self.dtype)

    def vector(self, weight: Tensor) -> Tensor:
        return torch.empty(weight.shape, device=self.device).copy_(weight)

    def begin(self, batch: Batch) -> None:
        arrays = batch.tokens, batch.positions, batch.slots, batch.outputs
        tokens, positions, slots, outputs = map(self.upload, arrays)
        self.rows = DeviceBatch(tokens, positions, slots, outputs, self.rotation(positions))
        self._batch, self._outputs_only = batch, False

    def upload(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device, non_blocking=True)

    def runner(self, forward: Callable[[], Tensor]) -> Runner:
        def run(batch: Batch) -> Tensor:
            self.begin(batch)
            return forward().float()

        return run

    def embed(
        self, table: Matrix, columns: range, scale: float = 1.0, add_to: Tensor | None = None
    ) -> Tensor:
        tokens = self.rows.tokens[self.rows.outputs] if self._outputs_only else self.rows.tokens
        found = self._rows_of(table, tokens, columns).contiguous()
        return _deliver(found if scale == 1 else found * scale, found, False, add_to)

    def split(self, x: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
        parts: Sequence[Tensor] = x.split(list(widths), dim=1)
        return parts

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), dim=1)

    def select(self, x: Tensor, columns: Tensor) -> Tensor:
        return x.index_select(1, columns)

    def keep_outputs(self, x: Tensor) -> Tensor:
        self._outputs_only = True
        return x[self.rows.outputs]

    def norm(
        self,
        x: Tensor,
        weight: Tensor,
        epsilon: float,
        *,
        groups: int = 1,
        in_place: bool = False,
        add_to: Tensor | None = None,
    ) -> Tensor:
        normed = formulas.rms_norm(x.unflatten(1, (groups, -1)), epsilon).flatten(1)
        return _deliver(normed * weight, x, in_place, add_to)

    def activate(
        self,
        x: Tensor,
        activation: Activation,
        *,
        times: Tensor | None = None,
        scale: float = 1.0,
        in_place: bool = False,
        add_to: Tensor | None = None,
    ) -> Tensor:
        return _deliver(formulas.activate(x, activation, times) * scale, x, in_place, add_to)

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        *,
        scale: float = 1.0,
        add_to: Tensor | None = None,
        routes: Routes = None,
    ) -> Tensor:
        if routes is None and add_to is not None and matrix.bias is None:
            return add_to.addmm_(x, self._expert(matrix, 0)[0].T, alpha=scale)
        if routes is None:
            product = functional.linear(x, *self._expert(matrix, 0))
        else:
            product = x.new_empty(len(routes), matrix.outputs)
            for expert in routes.unique().tolist():
                (rows,) = torch.where(routes == expert)
                inputs = x[rows // (len(routes) // len(x))]
                product[rows] = functional.linear(inputs, *self._expert(matrix, expert))
        if matrix.gate:
            gates, values = product.chunk(2, dim=1)
            product = self.activate(gates, matrix.gate, times=values)
        return _deliver(product if scale == 1 else product * scale, product, False, add_to)

    def linear_by_head(self, x: Tensor, matrix: Matrix) -> Tensor:
        heads = matrix.experts
        weights = self._rows_of(matrix, slice(0, heads * matrix.outputs), range(matrix.inputs))
        inputs, weights = x.unflatten(1, (heads, -1)), weights.unflatten(0, (heads, -1))
        return torch.einsum("rhi,hoi->rho", inputs, weights).flatten(1)

    def _expert(self, matrix: Matrix, expert: int) -> tuple[Tensor, Tensor | None]:
        own = slice(expert * matrix.outputs, (expert + 1) * matrix.outputs)
        weight = self._rows_of(matrix, own, range(matrix.inputs))
        return weight, None if matrix.bias is None else matrix.bias[own]

    def _pages(self, heads: Heads) -> tuple[PagedVectors, PagedVectors]:
        """A layer's part of a page holds its keys, its values, and then any scales of each."""
        own = self.cache.narrow(1, self.layout[heads].start, heads.kv * self._head_elements(heads))
        tokens = heads.kv, PAGE_SIZE
        sizes = [math.prod(tokens) * size for size in (heads.size, heads.value_size)]
        keys, values, rest = own.split([*sizes, own.shape[1] - sum(sizes)], dim=1)
        key_scales = value_scales = None
        if self.precision.int8_cache:
            key_scales, value_scales = rest.view(torch.float32).unflatten(1, (2, *tokens)).unbind(1)
        return (
            PagedVectors(keys.unflatten(1, (*tokens, -1)), key_scales),
            PagedVectors(values.unflatten(1, (*tokens, -1)), value_scales),
        )

    def _angles(self, heads: Heads) -> tuple[Tensor, Tensor] | None:
        if not heads.rope:
            return None
        start, count = self._rope_starts[heads.rope], len(heads.rope.frequencies)
        cos, sin, _ = self.rows.rotation
        return cos.narrow(1, start, count), sin.narrow(1, start, count)

    def rotate_and_store(
        self,
        heads: Heads,
        queries: Tensor,
        keys: Tensor | None = None,
        values: Tensor | None = None,
        *,
        norms: HeadNorms | None = None,
    ) -> Tensor:
        def prepared(x: Tensor, role: int, rotated: bool) -> Tensor:
            if norms and role < len(norms.weights):
                x = formulas.rms_norm(x, norms.epsilon) * norms.weights[role]
            if not rotated:
                return x
            if angles := self._angles(heads):
                x = formulas.rotate(x, *angles)
            return int8_cache.hadamard(x, self._hadamard_size(heads))

        if keys is not None and values is not None:
            keys, values = keys.unflatten(1, (heads.kv, -1)), values.unflatten(1, (heads.kv, -1))
            slots = self.rows.slots[self.layout[heads].table]
            page, offset = slots // PAGE_SIZE, slots % PAGE_SIZE
            key_pages, value_pages = self._pages(heads)
            key_pages.write(page, offset, prepared(keys, 1, rotated=True))
            value_pages.write(page, offset, prepared(values, 2, rotated=False))
        queries = prepared(queries.unflatten(1, (heads.queries, -1)), 0, rotated=True)
        if (scales := self.rows.rotation.query_scales) is not None:
            queries = queries * scales[:, None, None]
        return queries.to(self.dtype)

    def attend(
        self,
        heads: Heads,
        queries: Tensor,
        sinks: Tensor | None = None,
        latent_queries: Tensor | None = None,
    ) -> Tensor:
        if latent_queries is not None:
            queries = torch.cat([queries, latent_queries.unflatten(1, (heads.queries, -1))], dim=2)
        mixed = queries.new_empty(len(queries), heads.queries, heads.value_size)
        for span, rows in self._batch.rows_by_span():
            pages, offsets = self._keys_seen(heads, span, self._batch.positions[rows])
            keys, values = (half.read(pages, offsets).to(self.dtype) for half in self._pages(heads))
            if heads.latent:
                keys = torch.cat([keys, values], dim=2)
            mixed[rows] = formulas.attention(queries[rows], keys, values, heads, sinks)
        return mixed.flatten(1)

    def _keys_seen(self, heads: Heads, span: int, positions: np.ndarray) -> tuple[Tensor, Tensor]:
        """The page and offset of each key that a span's rows, at these positions, attend to."""
        first = max(positions[0] + 1 - heads.window, 0) if heads.window else 0
        indices, offsets = np.divmod(np.arange(first, positions[-1] + 1), PAGE_SIZE)
        batch, table = self._batch, self.layout[heads].table
        if table:
            pages = batch.window_tables[span, indices - batch.first_windows[span], table - 1]
        else:
            pages = batch.page_tables[span, indices]
        return self.upload(pages), self.upload(offsets)

    def _extents(self) -> Iterator[_Extent]:
        for first, count, *state in self._batch.extents.tolist():
            yield _Extent(slice(first, first + count), int(self._batch.positions[first]), *state)

    def _with_history(
        self, x: Tensor, owner: Convolution | Recurrence, extent: _Extent, history: int
    ) -> Tensor:
        """A span's rows after `history` earlier ones from its ring, which takes in the new ones."""
        length, width = owner.ring_shape
        ring = self.rings[extent.state].narrow(0, self._ring_starts[owner], length * width)
        ring, new = ring.view(length, width), x[extent.rows, :width]
        positions = torch.arange(-history, len(new), device=self.device) + extent.start
        earlier = positions[:history]
        rows = torch.cat([ring[earlier % length].where(earlier[:, None] >= 0, 0), new])
        ring[positions[history:][-length:] % length] = new[-length:]
        return rows.float()

    def convolve(self, x: Tensor, convolution: Convolution, filters: Tensor) -> Tensor:
        out = x.clone()
        for extent in self._extents():
            rows = self._with_history(x, convolution, extent, convolution.taps - 1)
            sums = (rows.unfold(0, convolution.taps, 1) * filters[:-1].T).sum(dim=2) + filters[-1]
            out[extent.rows, : convolution.channels] = formulas.activate(
                sums, convolution.activation
            )
        return out

    def recur(self, x: Tensor, recurrence: Recurrence, parameters: Tensor) -> Tensor:
        shape = recurrence.heads, recurrence.key_size, recurrence.value_size
        out = x.new_empty(len(x), recurrence.heads * recurrence.value_size)
        states = self.states.narrow(1, self._state_starts[recurrence], math.prod(shape))
        for extent in self._extents():
            rows = self._with_history(x, recurrence, extent, extent.replayed)
            stored = states[extent.state].view(shape)
            state = stored.zero_() if extent.start == extent.replayed else stored
            results = []
            for index, row in enumerate(rows):
                result, state = formulas.recurrence_step(row, state, recurrence, parameters)
                results.append(result)
                if index + 1 == len(rows) - extent.revocable:
                    stored.copy_(state)
            out[extent.rows] = torch.stack(results[extent.replayed :]).flatten(1)
        return out

    def choose(
        self, x: Tensor, router: Matrix, routing: Routing, parameters: Tensor
    ) -> tuple[Tensor, Tensor]:
        bias = None if router.bias is None else router.bias.float()
        logits = functional.linear(x.float(), router.weight.float(), bias)
        return formulas.choose_experts(logits, routing, parameters)

    def group(self, choices: Tensor, count: int) -> Routes:
        return choices.flatten()

    def combine(
        self, x: Tensor, weights: Tensor, routes: Routes, add_to: Tensor | None = None
    ) -> Tensor:
        weighted = x.view(*weights.shape, x.shape[1]).float() * weights[:, :, None]
        return _deliver(weighted.sum(dim=1), x, False, add_to)
