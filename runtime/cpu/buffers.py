"""Activations while a pass is recorded. They are not tensors, so a torch call in a layer fails at
once, where it would otherwise run during the recording and never again.
"""

import weakref
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from runtime.cpu.arena import Arena, round_up
from runtime.cpu.target import TASK_COLUMNS
from runtime.cpu.views import View

ROW_GAP = 32  # Rows a power of two apart would compete for one cache set.


class _Lease:
    """The memory is lent again once nothing refers to this."""


@dataclass(frozen=True)
class Buffer:
    memory: Tensor  # [most rows, width]
    outputs_only: bool
    fanout: int  # If it is not 0, each row has this many copies, sorted by expert or by head.
    lease: _Lease

    @property
    def width(self) -> int:
        return self.memory.shape[1]

    @property
    def view(self) -> View:
        return View(
            address=self.memory.data_ptr(),
            stride=self.memory.stride(0),
            width=self.width,
            narrow=self.memory.dtype == torch.bfloat16,
            outputs_only=self.outputs_only,
            fanout=max(self.fanout, 1),
        )

    def columns(self, start: int, width: int) -> "Buffer":
        return replace(self, memory=self.memory.narrow(1, start, width))


class Buffers:
    """Instructions run in the order of recording, so a buffer that the recording has let go of is
    free for all later ones. Each layer thus reuses the last one's, which are still in the caches.
    """

    def __init__(self, arena: Arena, max_rows: int) -> None:
        self._arena = arena
        self._max_rows = max_rows
        self._free: dict[Hashable, list[Tensor]] = defaultdict(list)

    def take(
        self, writer: Hashable, width: int, dtype: torch.dtype, outputs_only: bool, fanout: int = 0
    ) -> Buffer:
        """Only one kind of `writer` uses it, so that none leaves a NaN in another's padding."""
        free = self._free[writer, width, dtype, fanout]
        if not free:
            rows, stride = self._max_rows * max(fanout, 1), round_up(width, TASK_COLUMNS) + ROW_GAP
            free.append(self._arena.zeros(rows, stride, dtype=dtype)[:, :width])
        buffer = Buffer(free.pop(), outputs_only, fanout, _Lease())
        weakref.finalize(buffer.lease, free.append, buffer.memory)
        return buffer
