"""What a tier must do, and the one in host memory."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping
from operator import attrgetter

import numpy as np
from cachetools import LRUCache


class Store(ABC):
    """Several threads call it. Only `get` and `close` may wait for a device.

    An entry's rank is when it was last used, less a little for its depth. So the end of a prefix
    is evicted before its start, without which it would be of no use.
    """

    seconds_per_byte: float  # to load from it; a first guess, which `loading` corrects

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
    seconds_per_byte = 1 / 5e9

    def __init__(self, capacity: int) -> None:
        self._entries = LRUCache[str, np.ndarray](capacity, getsizeof=attrgetter("nbytes"))
        self._lock = threading.Lock()

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def get(self, name: str, size: int) -> np.ndarray | None:
        with self._lock:
            return self._entries.get(name)

    def put(self, name: str, data: np.ndarray, rank: float) -> None:
        if data.nbytes <= self._entries.maxsize:
            with self._lock:
                self._entries[name] = data

    def touch(self, ranks: Mapping[str, float]) -> None:
        with self._lock:
            for name in sorted(ranks, key=ranks.__getitem__):
                self._entries.get(name)

    def close(self) -> None:
        with self._lock:
            self._entries.clear()
