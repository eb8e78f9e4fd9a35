"""Zeroed, aligned memory that becomes resident only when it is written."""

import contextlib
import math
import mmap

import torch

CHUNK = 256 << 20
ALIGNMENT = 128
OVERRUN = 256  # Kernels read whole vectors, up to this many bytes past the end of a tensor.


class Arena:
    """Cuts tensors from large mappings, so that small ones lie on huge pages too."""

    def __init__(self) -> None:
        self._mappings: list[mmap.mmap] = []  # kept, because instructions hold bare addresses
        self._rest = torch.empty(0, dtype=torch.uint8)

    def zeros(self, *shape: int, dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        taken = round_up(size, ALIGNMENT)
        if taken + OVERRUN > len(self._rest):
            length = max(taken + OVERRUN, CHUNK)
            memory = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with contextlib.suppress(AttributeError, OSError):  # a system without huge pages
                memory.madvise(mmap.MADV_HUGEPAGE)
            self._mappings.append(memory)
            self._rest = torch.frombuffer(memory, dtype=torch.uint8)
        piece, self._rest = self._rest[:size], self._rest[taken:]
        return piece.view(dtype).view(shape)


def round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit
