"""The disk cache's index, in SQLite: each file's size and rank. Its lock orders all writers."""

import json
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

FILE_NAME = "index-1.sqlite"
LOCK_SECONDS = 5

_SCHEMA = (
    "CREATE TABLE entries (name TEXT PRIMARY KEY, size INTEGER NOT NULL, rank REAL NOT NULL)",
    "CREATE INDEX by_rank ON entries (rank)",
    "CREATE TABLE summary (size INTEGER NOT NULL, stamp INTEGER NOT NULL)",
    "INSERT INTO summary VALUES (0, random())",
    "CREATE TRIGGER added AFTER INSERT ON entries"
    " BEGIN UPDATE summary SET size = size + new.size, stamp = random(); END",
    "CREATE TRIGGER removed AFTER DELETE ON entries"
    " BEGIN UPDATE summary SET size = size - old.size, stamp = random(); END",
)


class Index:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self.is_new = not database.execute("SELECT 1 FROM sqlite_master").fetchone()
        for statement in _SCHEMA if self.is_new else ():
            database.execute(statement)

    @property
    def size(self) -> int:
        return int(self._database.execute("SELECT total(size) FROM summary").fetchone()[0])

    @property
    def stamp(self) -> int:
        """It changes whenever an entry comes or goes."""
        return hash(self._database.execute("SELECT stamp FROM summary").fetchone())

    def names(self) -> set[str]:
        # Fetching them row by row would take the GIL from the engine once for each.
        (joined,) = self._database.execute("SELECT group_concat(name, ' ') FROM entries").fetchone()
        return set((joined or "").split())

    def __contains__(self, name: str) -> bool:
        found = self._database.execute("SELECT 1 FROM entries WHERE name = ?", [name])
        return bool(found.fetchone())

    def lowest_below(self, rank: float) -> str | None:
        query = "SELECT name FROM entries WHERE rank < ? ORDER BY rank LIMIT 1"
        row = self._database.execute(query, [rank]).fetchone()
        return str(row[0]) if row else None

    def add(self, name: str, size: int, rank: float) -> None:
        self._database.execute("INSERT INTO entries VALUES (?, ?, ?)", [name, size, rank])

    def remove(self, name: str) -> bool:
        return bool(self._database.execute("DELETE FROM entries WHERE name = ?", [name]).rowcount)

    def touch(self, ranks: Mapping[str, float]) -> None:
        self._database.execute(
            "UPDATE entries SET rank = max(rank, value) FROM json_each(?) WHERE name = key",
            [json.dumps(ranks)],
        )


@contextmanager
def transaction(folder: Path) -> Iterator[Index]:
    """It opens the file each time, so the index may be deleted or replaced while servers run.
    A damaged one is deleted, and the next transaction starts another.
    """
    file = folder / FILE_NAME
    if not file.exists():
        file.touch(0o600)  # SQLite would let others read it. Its journal takes the same mode.
    try:
        with closing(sqlite3.connect(file, LOCK_SECONDS, isolation_level=None)) as database:
            database.execute("PRAGMA synchronous = OFF")
            database.execute("BEGIN IMMEDIATE")
            yield Index(database)
            database.execute("COMMIT")
    except sqlite3.DatabaseError as error:
        if _is_damage(error):
            file.unlink(missing_ok=True)
        raise


def _is_damage(error: sqlite3.DatabaseError) -> bool:
    """As opposed to a temporary fault, such as a lock or a full disk."""
    temporary = "BUSY", "LOCKED", "FULL", "IOERR", "CANTOPEN", "NOMEM", "READONLY_DBMOVED"
    name = getattr(error, "sqlite_errorname", "")  # Python's own errors have none.
    return not name.removeprefix("SQLITE_").startswith(temporary)
