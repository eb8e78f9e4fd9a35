"""Copies what has been computed down to every store, in a thread."""

import logging
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from runtime.transfers import Fence, Location, Transfers
from scheduler.tiers.store import Store

log = logging.getLogger("reins")

DEPTH_SECONDS = 1e-6  # See `Store`.


class Entry(NamedTuple):
    name: str
    location: Location
    depth: int  # in pages

    def rank(self, now: float) -> float:
        return now - DEPTH_SECONDS * self.depth


class Saver:
    """Its thread only copies memory. Each store takes what it is given without waiting."""

    def __init__(self, stores: Sequence[Store], transfers: Transfers) -> None:
        self._stores = stores
        self._transfers = transfers
        self._thread = ThreadPoolExecutor(1, "saving")
        self._page_copies: dict[int, Future] = {}
        self._slot_copies: dict[int | None, Future] = {}

    def touch(self, entries: Sequence[Entry], now: float) -> None:
        ranks = {entry.name: entry.rank(now) for entry in entries}
        for store in self._stores:
            store.touch(ranks)

    def save(self, entries: Sequence[Entry], now: float) -> None:
        self.touch(entries, now)
        if new := [entry for entry in entries if self._lacking(entry)]:
            copy = self._thread.submit(self._copy, new, now, self._transfers.fence())
            for _, (pages, slot), _ in new:
                self._page_copies |= dict.fromkeys(pages, copy)
                if slot is not None:
                    self._slot_copies[slot] = copy

    def before_reuse(self, location: Location) -> None:
        """This waits only if what was computed a moment ago is evicted already."""
        copies = [self._page_copies.pop(page, None) for page in location.pages]
        for copy in filter(None, [*copies, self._slot_copies.pop(location.slot, None)]):
            copy.result()

    def close(self) -> None:
        self._thread.shutdown()
        for store in self._stores:
            store.close()

    def _lacking(self, entry: Entry) -> list[Store]:
        return [store for store in self._stores if entry.name not in store]

    def _copy(self, entries: Sequence[Entry], now: float, fence: Fence) -> None:
        try:
            for entry in entries:
                if stores := self._lacking(entry):
                    data = self._transfers.read(entry.location, fence)
                    for store in stores:
                        store.put(entry.name, data, entry.rank(now))
        except Exception:
            log.exception("Part of the cache could not be saved")
