"""A bounded cache of a remote store's bytes, which processes share. What came first goes first."""

import logging
import sqlite3
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from featshard.store.errors import FeatshardError

DEFAULT_GIGABYTES = 20.0
FILE_NAME = "featshard-cache.sqlite"
WAIT_SECONDS = 300
_FILLER_BYTES = 64 << 20


def cache_key(store_id: str, checksum: str, offset: int) -> str:
    return f"{store_id}/{checksum}@{offset}"


class Cache:
    """One cache can serve several stores. Callers check what they get."""

    def __init__(self, folder: Path, gigabytes: float | None) -> None:
        if gigabytes is not None and not gigabytes > 0:
            raise FeatshardError("The cache's size must be more than 0 GB.")
        self._path, self._limit = folder / FILE_NAME, (gigabytes or DEFAULT_GIGABYTES) * 1e9
        self._has_warned = False
        folder.mkdir(parents=True, exist_ok=True)

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        rows = []
        with self._faults_as_warnings(), closing(self._connect()) as database:
            database.execute("begin")
            rows = [database.execute("select data from blobs where key = ?", (key,)).fetchone() for key in keys]
        return [row and row[0] for row in rows]

    def put(self, blobs: Mapping[str, bytes | memoryview]) -> None:
        with self._faults_as_warnings(), closing(self._connect()) as database:
            database.execute("begin immediate")
            largest = min(self._limit / 2, database.getlimit(sqlite3.SQLITE_LIMIT_LENGTH) / 2)
            for key, data in blobs.items():
                if len(data) <= largest:
                    self._make_room(database, len(data))
                    database.execute("insert or replace into blobs values (?, ?)", (key, data))
            database.execute("commit")

    def erase_others(self, store_id: str, removals: int, checksums: Collection[str]) -> None:
        """Once for each removal from a store, overwrite what came from any of its files but these."""
        with self._faults_as_warnings(), closing(self._connect()) as database:
            database.execute("create table if not exists removals (store text primary key, count integer)")
            done = "select 1 from removals where store = ? and count >= ?"
            if database.execute(done, (store_id, removals)).fetchone():
                return
            database.execute("pragma secure_delete = on")
            database.execute("begin immediate")
            # Free pages hold what made room for others. A blob of their size takes them, and is erased with the rest.
            (free,) = database.execute("select freelist_count * page_size from pragma_freelist_count, pragma_page_size")
            for start in range(0, free[0], _FILLER_BYTES):
                size = min(_FILLER_BYTES, free[0] - start)
                database.execute("insert or replace into blobs values (?, zeroblob(?))", (f"filler@{start}", size))
            for (key,) in database.execute("select key from blobs").fetchall():
                owner, _, checksum = key.rpartition("@")[0].rpartition("/")
                if not owner or (owner == store_id and checksum not in checksums):  # version 0.1 noted no owner
                    database.execute("delete from blobs where key = ?", (key,))
            database.execute("insert or replace into removals values (?, ?)", (store_id, removals))
            database.execute("commit")

    def _make_room(self, database: sqlite3.Connection, size: int) -> None:
        # One page more, for the key.
        used = "select (page_count - freelist_count + 1) * page_size"
        used += " from pragma_page_count, pragma_freelist_count, pragma_page_size"
        while database.execute(used).fetchone()[0] + size > self._limit:
            if not database.execute("delete from blobs where rowid = (select min(rowid) from blobs)").rowcount:
                return

    def _connect(self) -> sqlite3.Connection:
        """Anew each time, which is cheap, and safe across threads and forks."""
        database = sqlite3.connect(self._path, timeout=WAIT_SECONDS, isolation_level=None)
        for setting in ("synchronous = off", "secure_delete = fast", "page_size = 16384"):
            database.execute(f"pragma {setting}")
        database.execute("create table if not exists blobs (key text unique, data blob)")
        return database

    @contextmanager
    def _faults_as_warnings(self) -> Iterator[None]:
        """A full disk or a damaged cache must not end a job that the service can still feed."""
        try:
            yield
        except sqlite3.Error as error:
            if not self._has_warned:
                logging.getLogger(__name__).warning("The cache %s fails: %s. It is safe to delete.", self._path, error)
            self._has_warned = True
