"""Copies entries from the device down to the stores, in a thread."""

import logging
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import NamedTuple

from runtime.transfers import Fence, Location, Transfers
from scheduler.tiers.store import Store

log = logging.getLogger("reins")


class Entry(NamedTuple):
    name: str
    location: Location
    rank: float  # see `Store`


@dataclass(eq=False)
class _Copy:
    entry: Entry
    stores: Sequence[Store]
    fence: Fence
    is_done: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)


class Saver:
    """An evicted page may be handed out before it is copied. Whoever then writes to it calls
    `finish` first, which makes that one copy at once, and so never waits for the whole queue.
    """

    def __init__(self, transfers: Transfers) -> None:
        self._transfers = transfers
        self._queue: SimpleQueue[_Copy | None] = SimpleQueue()
        self._by_name: dict[str, _Copy] = {}
        self._by_place: dict[tuple[str, int], list[_Copy]] = {}
        self._thread = threading.Thread(target=self._keep_copying, name="saving", daemon=True)
        self._thread.start()

    def __contains__(self, name: str) -> bool:
        """Whether it is on its way to a store."""
        return name in self._by_name

    def save(self, entries: Sequence[Entry], stores: Sequence[Store], fence: Fence) -> None:
        """Those that are stored already only get their new rank."""
        for store in stores:
            store.touch({entry.name: entry.rank for entry in entries})
        for entry in entries:
            pending = self._by_name.get(entry.name)
            if set(_wanting(entry.name, stores)).difference(pending.stores if pending else ()):
                copy = self._by_name[entry.name] = _Copy(entry, stores, fence)
                for place in _places(entry.location):
                    self._by_place[place] = [*self._unfinished(place), copy]
                self._queue.put(copy)

    def is_copying(self, location: Location) -> bool:
        return any(map(self._unfinished, _places(location)))

    def finish(self, location: Location) -> None:
        for place in _places(location):
            for copy in self._unfinished(place):
                self._make(copy)

    def finish_named(self, name: str) -> None:
        if copy := self._by_name.get(name):
            self._make(copy)

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join()

    def _unfinished(self, place: tuple[str, int]) -> list[_Copy]:
        return [copy for copy in self._by_place.get(place, ()) if not copy.is_done]

    def _keep_copying(self) -> None:
        while copy := self._queue.get():
            self._make(copy)

    def _make(self, copy: _Copy) -> None:
        name, location, rank = copy.entry
        with copy.lock:
            if copy.is_done:
                return
            try:
                if stores := _wanting(name, copy.stores):
                    data = self._transfers.read(location, copy.fence)
                    for store in stores:
                        store.put(name, data, rank)
            except Exception:
                log.exception("Part of the cache could not be saved")
            copy.is_done = True
            if self._by_name.get(name) is copy:
                self._by_name.pop(name, None)


def _wanting(name: str, stores: Sequence[Store]) -> list[Store]:
    return [store for store in stores if name not in store and not store.is_behind]


def _places(location: Location) -> Iterator[tuple[str, int]]:
    yield from (("page", page) for page in location.pages)
    if location.slot is not None:
        yield "slot", location.slot
