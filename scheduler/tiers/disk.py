"""The tier on disk. One thread does all its writing, and keeps a copy of the index's names in
memory, so that the engine never waits for a disk or for another server's lock.
"""

import errno
import logging
import math
import shutil
import sqlite3
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from scheduler.tiers.folder import CHECKSUM_BYTES, Folder
from scheduler.tiers.index import Index, transaction
from scheduler.tiers.store import Store

log = logging.getLogger("reins")

MOST_UNWRITTEN = 2 << 30  # bytes that wait for a slow disk; any more are dropped
LEFT_FREE = 1 << 30  # of the disk, or a twentieth of a small one
POLL_SECONDS = 1  # for what other servers have written
RELOADING_SHARE = 0.01  # of the time, at most, since it keeps the GIL
CLOSING_SECONDS = 4


@dataclass
class _Changes:
    added: dict[str, float] = field(default_factory=dict)  # each with its rank
    touched: dict[str, float] = field(default_factory=dict)
    damaged: set[str] = field(default_factory=set)


class DiskStore(Store):
    is_durable = True
    seconds_per_byte = 1 / 1e9

    def __init__(self, parent: Path, capacity: int) -> None:
        """Raises `OSError` if the folder cannot be made private."""
        self._folder = Folder(parent)
        try:
            self._folder.prepare()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # A full disk may yet be cleared.
                raise
        self._capacity = capacity
        self._names: set[str] = set()
        self._stamp: int | None = None  # of the index, when `_names` last agreed with it
        self._is_reconciled = False  # whether the index is known to list just the folder's files
        self._next_reload = 0.0
        self._unwritten: dict[str, np.ndarray] = {}
        self._unwritten_bytes = 0
        self._changes = _Changes()
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._is_closing = False
        self._faults: set[str] = set()
        self._write(_Changes())
        if not self._is_reconciled:  # A damaged index has now been deleted.
            self._write(_Changes())
        self._writer = threading.Thread(target=self._keep_writing, name="disk", daemon=True)
        self._writer.start()

    @property
    def is_behind(self) -> bool:
        return self._unwritten_bytes >= MOST_UNWRITTEN

    def __contains__(self, name: str) -> bool:
        return name in self._unwritten or name in self._names

    def get(self, name: str, size: int) -> np.ndarray | None:
        if (data := self._unwritten.get(name)) is None:
            data = self._folder.read(name, size)
        if data is None:
            with self._lock:
                self._names.discard(name)
                self._changes.damaged.add(name)
        return data

    def put(self, name: str, data: np.ndarray, rank: float) -> None:
        with self._lock:
            if name not in self:
                self._unwritten[name], self._changes.added[name] = data, rank
                self._unwritten_bytes += data.nbytes
        self._wake.set()

    def touch(self, ranks: Mapping[str, float]) -> None:
        with self._lock:
            self._changes.touched |= {name: rank for name, rank in ranks.items() if name in self}

    def close(self) -> None:
        self._is_closing = True
        self._wake.set()
        self._writer.join(CLOSING_SECONDS)

    def _keep_writing(self) -> None:
        is_last = False
        while not is_last:
            self._wake.wait(POLL_SECONDS)
            self._wake.clear()
            with self._lock:
                changes, self._changes, is_last = self._changes, _Changes(), self._is_closing
            self._write(changes)
            for name in changes.added:  # A failed transaction leaves some.
                self._let_go(name)

    def _let_go(self, name: str) -> None:
        with self._lock:
            if name in self._unwritten and name not in self._changes.added:
                self._unwritten_bytes -= self._unwritten.pop(name).nbytes

    def _write(self, changes: _Changes) -> None:
        """Files change only under the index's lock, so no server sees another's work half done."""
        try:
            self._folder.prepare()
            with transaction(self._folder.path) as index:
                self._catch_up(index)
                is_current = index.stamp == self._stamp
                for name in changes.damaged:
                    self._remove(index, name)
                index.touch(changes.touched)
                limit = self._limit(index)
                self._make_room(index, limit, math.inf)
                for name, rank in changes.added.items():
                    self._add(index, name, rank, limit)
                    self._let_go(name)
                self._stamp = index.stamp if is_current else None
        except (OSError, sqlite3.Error) as error:
            self._is_reconciled = False
            self._warn(error)

    def _catch_up(self, index: Index) -> None:
        started = time.monotonic()
        self._is_reconciled &= not index.is_new
        if started < self._next_reload or (self._is_reconciled and index.stamp == self._stamp):
            return
        self._names = index.names()
        # A killed server, a failed transaction or a lost index leaves the two out of step.
        if not self._is_reconciled:
            files = self._folder.names()
            for name in self._names - files:
                self._remove(index, name)
            for name in files - self._names:
                found = (self._folder.path / name).lstat()
                index.add(name, found.st_size, found.st_mtime)
            self._names, self._is_reconciled = files, True
        self._stamp = index.stamp
        self._next_reload = started + min((time.monotonic() - started) / RELOADING_SHARE, 30)

    def _limit(self, index: Index) -> int:
        """On a disk that is nearly full the cache stops growing, and new entries replace old."""
        total, _, free = shutil.disk_usage(self._folder.path)
        room = max(free - min(LEFT_FREE, total // 20), 0)
        if room < min(self._unwritten_bytes, self._capacity - index.size):
            self._warn(OSError("the disk is nearly full"))
        return min(self._capacity, index.size + room)

    def _add(self, index: Index, name: str, rank: float, limit: int) -> None:
        size = CHECKSUM_BYTES + self._unwritten[name].nbytes
        if name in index or size > limit or not self._make_room(index, limit - size, rank):
            return
        try:
            self._folder.write(name, self._unwritten[name])
        except OSError as error:
            self._warn(error)
        else:
            index.add(name, size, rank)
            self._names.add(name)

    def _make_room(self, index: Index, limit: int, rank: float) -> bool:
        """Whether evicting entries of a lower rank brought the size down to `limit`."""
        while index.size > limit:
            if not (name := index.lowest_below(rank)) or not self._remove(index, name):
                return False
        return True

    def _remove(self, index: Index, name: str) -> bool:
        self._names.discard(name)
        self._folder.delete(name)
        return index.remove(name)

    def _warn(self, error: Exception) -> None:
        if (fault := getattr(error, "strerror", None) or str(error)) not in self._faults:
            self._faults.add(fault)
            log.warning("The disk cache could not be written (%s). Only speed is lost.", fault)
