"""The operations on CUDA: cuBLAS for large products, Triton for the rest."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from runtime.batch import PAGE_SIZE, Batch
from runtime.cuda import attention, kernels, linear, tiles
from runtime.cuda.blocks import FEW_ROWS, Blocks, Tuning, block_for
from runtime.cuda.graphs import Graphs
from runtime.cuda.packing import Shape, pack, sections
from runtime.operations import Geometry, Matrix, Precision, Runner, quantize
from runtime.reference import Rows, TorchOperations


def _launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: int) -> None:
    if all(grid):
        kernel[grid](*arguments, **options)


class CudaOperations(TorchOperations):
    def __init__(self, geometry: Geometry, precision: Precision, device: torch.device) -> None:
        super().__init__(geometry, precision, device)
        self._tuning = Tuning(geometry, self.dtype, device)

    def begin(self, batch: Batch) -> None:
        tiling = self._tiling(batch, len(batch.tokens))
        shape = Shape(len(batch.tokens), len(batch.outputs), int(tiling.parts.sum()))
        self._unpack(self.upload(pack(batch, tiling, shape)), shape)

    def runner(self, forward: Callable[[], Tensor]) -> Runner:
        def padded(packed: Tensor, shape: Shape) -> Tensor:
            self._unpack(packed, shape)
            return forward()

        graphs, eager = Graphs(padded, self._most_parts, self.device), super().runner(forward)

        def run(batch: Batch) -> Tensor:
            if shape := graphs.shape_for(batch):
                tiling = self._tiling(batch, shape.rows)
                if tiling.parts.sum() <= shape.parts:
                    self.has_graphs = True
                    return graphs.replay(pack(batch, tiling, shape), shape)[: len(batch.outputs)]
            return eager(batch)

        return run

    def norm(self, hidden: Tensor, weight: Tensor) -> Tensor:
        normed, width = torch.empty_like(hidden), len(weight)
        warps = min(8, cdiv(block_for(width), 256))
        arguments = hidden, weight, normed, self.geometry.norm_epsilon, width, block_for(width)
        _launch(kernels.norm, (len(hidden),), *arguments, num_warps=warps)
        return normed

    def linear(self, x: Tensor, matrix: Matrix, add_to: Tensor | None = None) -> Tensor:
        if not (blocks := self._tuning.product(len(x), matrix)):
            return super().linear(x, matrix, add_to)
        out = x.new_empty(len(x), matrix.outputs) if add_to is None else add_to
        return self._product(x, matrix, out, blocks, add=out is add_to)

    def gated(self, x: Tensor, matrix: Matrix) -> Tensor:
        width, block = matrix.outputs // 2, 1024
        inner = x.new_empty(len(x), width)
        if blocks := self._tuning.product(len(x), matrix):
            return self._product(x, matrix, inner, blocks)
        grid = len(x), cdiv(width, block)
        _launch(kernels.gate, grid, self.linear(x, matrix), inner, width, block)
        return inner

    def rotate_and_store(self, qkv: Tensor, layer: int, head_norms: Tensor | None) -> Tensor:
        heads, rows, block = self.geometry.layers[layer], self.rows, 8
        queries = qkv.new_empty(len(qkv), heads.queries * heads.size)
        rotation = (rows.cos, rows.sin) if rows.cos.numel() else (None, None)
        _launch(
            kernels.rotate_and_store,
            (len(qkv), cdiv(heads.queries + 2 * heads.kv, block)),
            *(qkv, queries, self._layer_start(layer), rows.slots, *rotation, head_norms),
            *(self.geometry.norm_epsilon, self.page_elements, PAGE_SIZE),
            *(heads.queries, heads.kv, heads.size, block, block_for(heads.size // 2)),
        )
        return queries

    def attend(self, queries: Tensor, layer: int) -> Tensor:
        heads, own, rows = self.geometry.layers[layer], self._sections, len(queries)
        out, blocks = torch.empty_like(queries), self._tuning.attention(rows)
        means = queries.new_empty(self._parts, heads.queries, heads.size, dtype=torch.float32)
        parts = means, means.new_empty(self._parts, heads.queries), own.first_parts
        _launch(
            attention.attend,
            (heads.kv, self._tuning.tiles + min(rows, 3 * self._tuning.tiles)),
            *(queries, self._layer_start(layer), out, *parts, own.positions, own.work, heads.sinks),
            *(heads.scale, heads.softcap, heads.window or 0, self.page_elements, PAGE_SIZE),
            *(heads.kv, heads.group, heads.size, *blocks.sizes, block_for(heads.size)),
            num_warps=blocks.warps,
            num_stages=blocks.stages,
        )
        part_block, head_block = (32, 1) if rows <= FEW_ROWS else (4, 8)
        grid = rows, cdiv(heads.queries, head_block)
        sizes = heads.queries, heads.size, part_block, head_block, block_for(heads.size)
        _launch(attention.combine, grid, *parts, out, *sizes)
        return out

    def experts(self, weights: Tensor, biases: Tensor | None) -> Matrix:
        """One matrix for all, whose `outputs` are those of one expert."""
        bias = None if biases is None else self.vector(biases)
        if not self.int8:
            return Matrix(weights.to(self.dtype).contiguous(), bias, weights.shape[1])
        rounded, scales = map(torch.cat, zip(*map(quantize, weights), strict=True))
        return Matrix(rounded.contiguous(), bias, weights.shape[1], scales)

    def route(self, choices: Tensor, experts: int) -> Tensor:
        count = len(choices)
        routes = choices.new_empty(min(count, experts), 2 + count, dtype=torch.int32)
        _launch(linear.route, (len(routes),), choices, routes, count, experts, 1024)
        return routes

    def routed(self, x: Tensor, experts: Matrix, routes: Tensor, repeats: int) -> Tensor:
        out = x.new_empty(len(x) * repeats, experts.outputs)
        blocks = self._tuning.routed(len(out) // len(routes), experts)
        return self._product(x.contiguous(), experts, out, blocks, routes=routes)

    def _layer_start(self, layer: int) -> Tensor:
        return self.cache[0, self._layer_starts[layer] :]

    def _unpack(self, packed: Tensor, shape: Shape) -> None:
        self._sections, self._parts = sections(packed, shape), shape.parts
        tokens, positions, slots, outputs, *_ = self._sections
        self.rows = Rows(tokens, positions, slots, outputs, *self.rotation(positions))

    def _tiling(self, batch: Batch, rows: int) -> tiles.Tiling:
        return tiles.cut(batch, self._tuning.tile_height(rows), self._tuning.tiles)

    def _most_parts(self, rows: int) -> int:
        """Enough unless prefixes branch very often; such a batch runs without a graph."""
        return 4 * rows + 2 * self._tuning.tiles * min(rows, self._tuning.tile_height(rows))

    def _product(
        self,
        x: Tensor,
        matrix: Matrix,
        out: Tensor,
        blocks: Blocks,
        add: bool = False,
        routes: Tensor | None = None,
    ) -> Tensor:
        """It is gated if `out` is half as wide as the matrix."""
        rows, width, (height, columns, _) = len(out), matrix.outputs, blocks.sizes
        # An expert's programs loop if it has more than its share of the rows.
        experts = 1 if routes is None else len(routes)
        _launch(
            linear.product,
            (cdiv(rows, experts * height), cdiv(width, columns), experts),
            *(x, matrix.weight, matrix.scales, matrix.bias, out, routes, rows, width, x.shape[1]),
            *(rows // max(1, len(x)), out.shape[1] < width, add, *blocks.sizes),
            num_warps=blocks.warps,
            num_stages=blocks.stages,
        )
        return out
