"""The disk cache's files. Each is a checksum, of its name and its data, and then the data."""

import os
import stat
from contextlib import suppress
from pathlib import Path

import numpy as np
from xxhash import xxh3_128

from scheduler.tiers.names import NAME

# Files are deleted and permissions set only in here, never in the folder that the user named.
SUBFOLDER = "reins-cache"
CHECKSUM_BYTES = 16


class Folder:
    def __init__(self, parent: Path) -> None:
        self.path = parent / SUBFOLDER

    def prepare(self) -> None:
        """Makes it exist, for its owner alone."""
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        found = self.path.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
            raise PermissionError(f"{self.path} is a link, or belongs to another user")
        if stat.S_IMODE(found.st_mode) != 0o700:
            self.path.chmod(0o700)

    def names(self) -> set[str]:
        return set(filter(NAME.fullmatch, os.listdir(self.path)))

    def read(self, name: str, size: int) -> np.ndarray | None:
        try:
            stored = np.fromfile(self.path / name, np.uint8, count=CHECKSUM_BYTES + size + 1)
        except OSError:
            return None
        checksum, data = stored[:CHECKSUM_BYTES].tobytes(), stored[CHECKSUM_BYTES:]
        return data if len(data) == size and checksum == _checksum(name, data) else None

    def write(self, name: str, data: np.ndarray) -> None:
        """It is not synced. If a power cut tears it, its checksum shows that."""
        self.delete(name)
        try:
            with open(self.path / name, "xb", opener=_open_private) as file:
                file.write(_checksum(name, data))
                file.write(data.data)
        except OSError:
            self.delete(name)
            raise

    def delete(self, name: str) -> None:
        if NAME.fullmatch(name):  # A damaged index could name any file.
            with suppress(FileNotFoundError, IsADirectoryError):
                (self.path / name).unlink()


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _checksum(name: str, data: np.ndarray) -> bytes:
    digest = xxh3_128(name.encode())
    digest.update(data.data)
    return digest.digest()
