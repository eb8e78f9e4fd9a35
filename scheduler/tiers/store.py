"""What a tier must do, and the one in host memory."""

import threading
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Mapping

import numpy as np


class Store(ABC):
    """Several threads call it. Only `get` and `close` may wait for a device.

    An entry's rank is when it was last used, less a little for its depth. So the end of a prefix
    is evicted before its start, without which it would be of no use.
    """

    is_durable: bool  # whether it outlives the server
    seconds_per_byte: float  # to load from it; a first guess, which `loading` corrects

    @property
    def is_behind(self) -> bool:
        """Whether it has so much left to write that it takes no more for now."""
        return False

    @abstractmethod
    def __contains__(self, name: str) -> bool: ...

    @abstractmethod
    def get(self, name: str, size: int) -> np.ndarray | None:
        """If it is gone or damaged, the store no longer lists it."""

    @abstractmethod
    def put(self, name: str, data: np.ndarray, rank: float) -> None:
        """It may be dropped."""

    @abstractmethod
    def touch(self, ranks: Mapping[str, float]) -> None: ...

    @abstractmethod
    def close(self) -> None: ...


class HostStore(Store):
    """Entries come in the order in which the device evicts them, so that order stands for rank."""

    is_durable = False
    seconds_per_byte = 1 / 5e9

    def __init__(self, capacity: int) -> None:
        self._room = capacity
        self._entries: OrderedDict[str, np.ndarray] = OrderedDict()
        self._lock = threading.Lock()

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def get(self, name: str, size: int) -> np.ndarray | None:
        with self._lock:
            if name in self._entries:  # The device will have it, so this copy is the first to go.
                self._entries.move_to_end(name, last=False)
            return self._entries.get(name)

    def put(self, name: str, data: np.ndarray, rank: float) -> None:
        with self._lock:
            if name not in self._entries:
                self._entries[name] = data
                self._room -= data.nbytes
            while self._room < 0:
                self._room += self._entries.popitem(last=False)[1].nbytes

    def touch(self, ranks: Mapping[str, float]) -> None:
        with self._lock:
            for name in sorted(filter(self.__contains__, ranks), key=ranks.__getitem__):
                self._entries.move_to_end(name)

    def close(self) -> None:
        """It has nothing to finish."""
