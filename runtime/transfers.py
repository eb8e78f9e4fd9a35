"""Copies parts of the cache to and from host memory, in threads that run beside the passes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from runtime.operations import Operations

Fence: TypeAlias = torch.cuda.Event | None


class Location(NamedTuple):
    """Some pages, or the slot of a recurrent state."""

    pages: Sequence[int] = ()
    slot: int | None = None


class Transfers:
    def __init__(self, ops: Operations) -> None:
        self._ops = ops
        self._stream = torch.cuda.Stream(ops.device) if ops.device.type == "cuda" else None

    def size(self, location: Location) -> int:
        state = 0 if location.slot is None else self._ops.slot_bytes
        return len(location.pages) * self._ops.page_bytes + state

    def fence(self) -> Fence:
        """A copy that is given this starts after all that the engine has launched so far."""
        return torch.cuda.current_stream(self._ops.device).record_event() if self._stream else None

    def read(self, location: Location, fence: Fence) -> np.ndarray:
        data = np.empty(self.size(location), np.uint8)
        with self._after(fence):
            for row, part in self._pairs(location, data):
                part.copy_(row)
        return data

    def write(self, location: Location, data: np.ndarray, fence: Fence) -> None:
        with self._after(fence):
            for row, part in self._pairs(location, data):
                row.copy_(part)

    def _pairs(self, location: Location, data: np.ndarray) -> Iterator[tuple[Tensor, Tensor]]:
        """The bytes of each row of the cache, with their part of `data`."""
        ops = self._ops
        rows = [ops.cache[page] for page in location.pages]
        if location.slot is not None:
            rows += [memory[location.slot] for memory in (ops.rings, ops.states) if memory.numel()]
        parts = torch.from_numpy(data).split([row.nbytes for row in rows])
        return zip((row.view(torch.uint8) for row in rows), parts, strict=True)

    @contextmanager
    def _after(self, fence: Fence) -> Iterator[None]:
        """The copies block this thread alone, since they have a CUDA stream of their own."""
        with torch.inference_mode():
            if fence is None:
                yield
                return
            fence.synchronize()
            with torch.cuda.stream(self._stream):
                yield
