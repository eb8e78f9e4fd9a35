"""CUDA graphs for small batches: each is padded to a fixed size and copied into fixed buffers."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from runtime.batch import Batch

SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
LONGEST_SPAN = 32  # a graph attends row by row, which is wasteful for a real prompt

Replay = Callable[[], Tensor]


def capture(forward: Replay, pool: object) -> Replay:
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        forward()  # compiles the kernels, which cannot be done during a capture
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):  # type: ignore[arg-type]
        logits = forward()

    def replay() -> Tensor:
        graph.replay()
        return logits

    return replay


class StaticBatch:
    """A padding row has token 0 at position 0 of the first span. Its slot of -1 stores nothing."""

    def __init__(self, pages: int, device: torch.device) -> None:
        most = SIZES[-1]
        self._host = np.zeros(7 * most, np.int64)
        self._buffer = torch.zeros(7 * most, dtype=torch.int64, device=device)
        self.page_tables = torch.zeros(most, pages, dtype=torch.int64, device=device)
        self.tokens, self.positions, self.slots, self.outputs = self._buffer[: 4 * most].view(
            4, most
        )
        self.tiles = self._buffer[4 * most :].view(most, 3)
        nothing = np.zeros(0, np.int64)
        self.fill(Batch(nothing, nothing, nothing, nothing, nothing.reshape(0, 0), nothing))

    def size_for(self, batch: Batch) -> int | None:
        if (
            np.bincount(batch.spans).max() > LONGEST_SPAN
            or batch.page_tables.shape[1] > self.page_tables.shape[1]
        ):
            return None
        return next((size for size in SIZES if size >= len(batch.tokens)), None)

    def fill(self, batch: Batch) -> None:
        most, rows = SIZES[-1], len(batch.tokens)
        columns, tiles = (
            self._host[: 4 * most].reshape(4, most),
            self._host[4 * most :].reshape(most, 3),
        )
        columns[:] = np.array([0, 0, -1, 0])[:, None]
        columns[:3, :rows] = batch.tokens, batch.positions, batch.slots
        columns[3, : len(batch.outputs)] = batch.outputs
        tiles[:, 0], tiles[:, 1], tiles[:, 2] = np.arange(most), 1, 0
        tiles[:rows, 2] = batch.spans
        # From pageable memory, a copy has read its source by the time that it returns.
        self._buffer.copy_(torch.from_numpy(self._host), non_blocking=True)
        spans, pages = batch.page_tables.shape
        self.page_tables[:spans, :pages].copy_(
            torch.from_numpy(batch.page_tables), non_blocking=True
        )
