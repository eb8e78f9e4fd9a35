"""The operations on CUDA: cuBLAS for products, Triton for the rest."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import triton
from torch import Tensor

from runtime.batch import PAGE_SIZE, Batch
from runtime.cuda import attention, graphs, kernels
from runtime.operations import Geometry, Matrix, Precision, Runner
from runtime.reference import Rows, TorchOperations

PROGRAMS = 512  # enough to keep every multiprocessor of a large GPU busy
MOST_SPLITS = 32
SHORT_SPAN = 4  # rows; up to this, each row is a tile of its own and may be split
LONGEST_TABLE = 8192  # pages in a graph's page table; a longer sequence runs without a graph
NO_WINDOW = 1 << 30


def _block(size: int) -> int:
    return max(16, int(triton.next_power_of_2(size)))


class CudaOperations(TorchOperations):
    def __init__(self, geometry: Geometry, precision: Precision, device: torch.device) -> None:
        super().__init__(geometry, precision, device)
        # Tiles must fit in shared memory, which on the smaller GPUs is about 100 kB.
        head_bytes = _block(max(heads.size for heads in geometry.layers)) * self.dtype.itemsize
        self._query_block = max(16, min(128, 32768 // head_bytes))
        self._key_block = max(16, min(64, 16384 // head_bytes))
        self._tile_rows = max(1, self._query_block // max(heads.group for heads in geometry.layers))
        self._tiles: list[tuple[Tensor, int]] = []  # each list of tiles, with their most rows

    def begin(self, batch: Batch) -> None:
        super().begin(batch)
        tiles: dict[int, list[tuple[int, int, int]]] = {}
        for span, rows in batch.rows_by_span():
            height = 1 if rows.stop - rows.start <= SHORT_SPAN else self._tile_rows
            starts = reversed(range(rows.start, rows.stop, height))  # the longest work first
            tiles.setdefault(height, []).extend(
                (row, min(height, rows.stop - row), span) for row in starts
            )
        self._tiles = [(self.upload(np.array(listed)), height) for height, listed in tiles.items()]

    def runner(self, forward: Callable[[], Tensor]) -> Runner:
        static = graphs.StaticBatch(min(len(self.cache), LONGEST_TABLE), self.device)

        def padded(size: int) -> Tensor:
            vectors = (
                x[:size] for x in (static.tokens, static.positions, static.slots, static.outputs)
            )
            tokens, positions, slots, outputs = vectors
            self.rows = Rows(
                tokens, positions, slots, outputs, static.page_tables, *self.rotation(positions)
            )
            self._tiles = [(static.tiles[:size], 1)]
            return forward().float()

        replays: dict[int, graphs.Replay] = {
            size: partial(padded, size) for size in reversed(graphs.SIZES)
        }
        if (
            self.device.type == "cuda"
        ):  # under Triton's interpreter, the same buffers run uncaptured
            pool = torch.cuda.graph_pool_handle()
            replays = {size: graphs.capture(replay, pool) for size, replay in replays.items()}
        eager = super().runner(forward)

        def run(batch: Batch) -> Tensor:
            if (size := static.size_for(batch)) is None:
                return eager(batch)
            static.fill(batch)
            return replays[size]()[: len(batch.outputs)]

        return run

    def norm(self, hidden: Tensor, weight: Tensor) -> Tensor:
        normed, width = torch.empty_like(hidden), len(weight)
        if len(hidden):
            epsilon = self.geometry.norm_epsilon
            kernels.norm[(len(hidden),)](hidden, weight, normed, epsilon, width, _block(width))
        return normed

    def linear(self, x: Tensor, matrix: Matrix, add_to: Tensor | None = None) -> Tensor:
        if matrix.scales is None:
            return super().linear(x, matrix, add_to)
        rows, width = len(x), matrix.outputs
        out = x.new_empty(rows, width)
        blocks = (16, 32, 256) if rows <= 32 else (64, 128, 64)
        grid = triton.cdiv(rows, blocks[0]), triton.cdiv(width, blocks[1])
        if rows:
            kernels.int8_linear[grid](
                x, matrix.weight, matrix.scales, out, rows, width, x.shape[1], *blocks
            )
        out = out if matrix.bias is None else out.add_(matrix.bias)
        return out if add_to is None else add_to.add_(out)

    def gated(self, x: Tensor, matrix: Matrix) -> Tensor:
        width, block = matrix.outputs // 2, 1024
        inner = x.new_empty(len(x), width)
        if len(x):
            kernels.gate[len(x), triton.cdiv(width, block)](
                self.linear(x, matrix), inner, width, block
            )
        return inner

    def rotate_and_store(self, qkv: Tensor, layer: int, head_norms: Tensor | None) -> Tensor:
        heads, rows, block = self.geometry.layers[layer], self.rows, 8
        queries = qkv.new_empty(len(qkv), heads.queries * heads.size)
        rotation = (rows.cos, rows.sin) if rows.cos.numel() else (None, None)
        kernels.rotate_and_store[len(qkv), triton.cdiv(heads.queries + 2 * heads.kv, block)](
            *(qkv, queries, self.layer_cache(layer), rows.slots, *rotation, head_norms),
            *(self.geometry.norm_epsilon, self.page_elements, PAGE_SIZE),
            *(heads.queries, heads.kv, heads.size, block, _block(heads.size // 2)),
        )
        return queries

    def attend(self, queries: Tensor, layer: int) -> Tensor:
        heads, tables = self.geometry.layers[layer], self.rows.page_tables
        out = torch.empty_like(queries)
        for tiles, height in self._tiles:
            wanted = triton.next_power_of_2(triton.cdiv(PROGRAMS, len(tiles) * heads.kv))
            splits = min(wanted, MOST_SPLITS) if height == 1 else 1
            shape = len(tiles), heads.queries, splits, heads.size + 1
            partials = queries.new_empty(shape, dtype=torch.float32) if splits > 1 else None
            query_block = _block(height * heads.group)
            attention.attend[len(tiles), heads.kv, splits](
                *(queries, self.layer_cache(layer), out, partials, tiles, self.rows.positions),
                *(tables, heads.sinks, tables.stride(0)),
                *(
                    heads.scale,
                    heads.softcap,
                    heads.window or NO_WINDOW,
                    self.page_elements,
                    PAGE_SIZE,
                ),
                *(heads.kv, heads.group, heads.size, splits),
                *(query_block, self._key_block, _block(heads.size)),
                num_warps=8 if query_block > 64 else 4,
                num_stages=2,
            )
            if splits > 1:
                sizes = heads.queries, heads.size, splits, _block(heads.size)
                attention.combine[len(tiles), heads.queries](partials, out, tiles, *sizes)
        return out
