"""CUDA graphs, which spare a pass its hundreds of launches. A batch is padded to a fixed shape."""

import logging
import warnings
from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from runtime.batch import LIMITS, Batch
from runtime.cuda.packing import Shape, blank
from runtime.errors import one_line

log = logging.getLogger("reins")

ROWS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 448, 512, 640, 768, 896, 1024)
FEW_OUTPUTS = 64  # up to this, logits cost no more than reading the head
MOST_OUTPUTS = LIMITS["cuda"].outputs
BUFFER = 1 << 22  # elements; half of it holds page tables for 256 sequences of 256k tokens


class Graphs:
    def __init__(
        self,
        forward: Callable[[Tensor, Shape], Tensor],
        parts_for: Callable[[int], int],
        tables: int,
        device: torch.device,
    ) -> None:
        """`forward` takes a packed batch. `parts_for` says how many parts some rows may have."""
        self._forward = forward
        self._buffer = torch.zeros(BUFFER, dtype=torch.int32, device=device)
        self._shapes = sorted(
            {
                Shape(rows, min(rows, outputs), parts_for(rows), tables)
                for rows in ROWS
                for outputs in (FEW_OUTPUTS, MOST_OUTPUTS if rows <= MOST_OUTPUTS else FEW_OUTPUTS)
            }
        )

    def shape_for(self, batch: Batch) -> Shape | None:
        rows, outputs = len(batch.tokens), len(batch.outputs)
        shape = next((s for s in self._shapes if s.rows >= rows and s.outputs >= outputs), None)
        tables = batch.page_tables.size + batch.window_tables.size
        return shape if shape and tables <= BUFFER // 2 and self._replays else None

    def replay(self, packed: np.ndarray, shape: Shape) -> Tensor:
        self._fill(packed)
        self._replays[shape]()
        return self._logits

    def _fill(self, packed: np.ndarray) -> None:
        # From pageable memory, a copy has read its source by the time that it returns.
        self._buffer[: len(packed)].copy_(torch.from_numpy(packed), non_blocking=True)

    def _pass(self, shape: Shape) -> None:
        self._logits[: shape.outputs] = self._forward(self._buffer, shape)

    @cached_property
    def _replays(self) -> dict[Shape, Callable[[], None]]:
        """Captured when the first is needed, so the trial step at start does without them."""
        self._fill(blank(self._shapes[0]))
        vocabulary = self._forward(self._buffer, self._shapes[0]).shape[1]
        self._logits = self._buffer.new_empty(MOST_OUTPUTS, vocabulary, dtype=torch.float32)
        if not self._buffer.is_cuda:  # under Triton's interpreter, the same buffers run uncaptured
            return {shape: partial(self._pass, shape) for shape in self._shapes}
        pool, side = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        try:
            return {shape: self._capture(shape, pool, side) for shape in reversed(self._shapes)}
        except RuntimeError as error:
            log.warning("This model runs without CUDA graphs, and slower (%s).", one_line(error))
            return {}

    def _capture(self, shape: Shape, pool: object, side: torch.cuda.Stream) -> Callable[[], None]:
        self._fill(blank(shape))
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            self._pass(shape)  # compiles the kernels, which cannot be done during a capture
        graph = torch.cuda.CUDAGraph()
        capture = torch.cuda.graph(graph, pool, side, "thread_local")  # type: ignore[arg-type]
        with warnings.catch_warnings(action="ignore"), capture:
            # A pass that waits for the GPU cannot be captured. This raises before CUDA itself
            # objects, which would leave the stream unusable.
            torch.cuda.set_sync_debug_mode("error")
            try:
                self._pass(shape)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return graph.replay
