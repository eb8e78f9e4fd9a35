"""How much work each program of a kernel gets. Those for experts, for packed weights and for
Turing are estimates. The others were tuned on an H100.
"""

from typing import Any, NamedTuple

import torch
from triton import next_power_of_2

from runtime.geometry import Geometry, Heads
from runtime.operations import Matrix

FEW_ROWS = 16  # up to this, our product beats cuBLAS's
FUSED_ROWS = 256  # With more, unpacking a whole matrix for cuBLAS costs less than it gains.
LARGEST_UNPACKED = 256 << 20  # weights; only a head has more
# Triton uses no tensor cores on Turing, which has this much. Its products then go through shared
# memory in float32, and large blocks take minutes to compile.
TURING_SHARED_MEMORY = 64 << 10


class Blocks(NamedTuple):
    sizes: tuple[int, ...]
    warps: int
    stages: int  # of loads in flight, each with a buffer in shared memory


def block_for(size: int) -> int:
    return max(16, int(next_power_of_2(size)))


class Tuning:
    def __init__(
        self,
        geometry: Geometry,
        dtype: torch.dtype,
        device: torch.device,
        shared_memory: int = 99 << 10,
    ) -> None:
        """`shared_memory` applies only without a GPU, which states its own."""
        self._processors, self.shared_memory = 4, shared_memory  # the interpreter's
        if device.type == "cuda":
            gpu: Any = torch.cuda.get_device_properties(device)
            self._processors = gpu.multi_processor_count
            self.shared_memory = gpu.shared_memory_per_block_optin
        self._itemsize = dtype.itemsize
        widest = max(heads.widest for heads in geometry.attention)
        self._head_bytes = block_for(widest) * dtype.itemsize
        self._group = max(self.group(heads) for heads in geometry.attention)
        # Of attention: a program for each tile and group, and two of those on each processor.
        groups = min(heads.queries // self.group(heads) for heads in geometry.attention)
        self.tiles = max(1, 2 * self._processors // groups)

    def group(self, heads: Heads) -> int:
        """How many query heads one program of attention takes."""
        return heads.subgroup(self._most_queries)

    @property
    def _most_queries(self) -> int:
        """How many queries fit in shared memory."""
        room = 8192 if self.shared_memory <= TURING_SHARED_MEMORY else 32768
        return max(1, room // self._head_bytes)

    def tile_height(self, rows: int) -> int:
        return self.attention(rows).sizes[0] // self._group

    def attention(self, rows: int) -> Blocks:
        """Queries and keys. Heads of over 256 bytes get fewer of each, to fit in shared memory."""
        if self.shared_memory <= TURING_SHARED_MEMORY:
            queries = max(next_power_of_2(self._group), min(32, self._most_queries))
            return Blocks((queries, 16), 4, 1)
        if rows * self._group <= 16:
            queries, keys, stages = 16, 64, 2
        else:
            queries, keys, stages = (64, 32, 5) if rows <= 256 else (128, 64, 3)
        queries = max(block_for(self._group), min(queries, self._most_queries))
        return Blocks((queries, max(16, keys // max(1, self._head_bytes // 256))), 4, stages)

    def product(self, rows: int, matrix: Matrix) -> Blocks | None:
        """Rows, columns and depth; or nothing, where cuBLAS is faster."""
        if not matrix.layout:
            return self.few_rows(matrix) if rows <= FEW_ROWS else None
        if rows > FUSED_ROWS and matrix.outputs * matrix.inputs <= LARGEST_UNPACKED:
            return None
        if rows <= 32:
            return self.few_rows(matrix)
        tuned = Blocks((64, 64, 128), 4, 4) if rows <= 64 else Blocks((128, 128, 64), 8, 3)
        return self._fitted(tuned, matrix)

    def few_rows(self, matrix: Matrix) -> Blocks:
        if matrix.layout:  # A warp unpacks 16 columns. Any more warps would repeat its work.
            warps = 4 if matrix.outputs >= 64 * self._processors else 2
            return self._fitted(Blocks((16, 16 * warps, 256), warps, 3), matrix)
        wide = matrix.outputs >= 16 * self._processors
        tuned = Blocks((16, 32, 256), 4, 4) if wide else Blocks((16, 16, 512), 2, 5)
        return self._fitted(tuned, matrix)

    def routed(self, rows: int, matrix: Matrix) -> Blocks:
        """The same, for experts that each get about this many rows."""
        if rows <= 8 and matrix.layout:
            return self.few_rows(matrix)
        if rows <= 8:
            return self._fitted(Blocks((16, 32, 256), 4, 4), matrix)
        tuned = Blocks((64, 128, 64), 4, 4) if rows <= 64 else Blocks((128, 128, 64), 8, 3)
        return self._fitted(tuned, matrix)

    def _fitted(self, tuned: Blocks, matrix: Matrix) -> Blocks:
        height, columns, depth = tuned.sizes
        if self.shared_memory <= TURING_SHARED_MEMORY:
            return Blocks((min(height, 64), min(columns, 64), 32), 4, 1)
        depth = depth * 2 // self._itemsize
        buffers = (tuned.stages - 1) * (height + columns) * self._itemsize
        while depth * buffers > self.shared_memory:
            depth //= 2
        return tuned._replace(sizes=(height, columns, depth))
