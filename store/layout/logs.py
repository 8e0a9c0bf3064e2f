"""Append-only index files, each kept twice. The manifest says how many bytes of each count, so a reader
never sees a half-written entry, and publishing costs the same however large the store is."""

import secrets

from xxhash import xxh3_64

from featshard.store.backends.storage import Changes, Storage
from featshard.store.layout.copies import read_log
from featshard.store.layout.manifest import Log, Part

MOST_PARTS = 32


class LogWriter:
    """Extends only files that it began itself, so a copy of the store made with hard links stays apart."""

    def __init__(self, storage: Storage, changes: Changes) -> None:
        self._storage, self._changes = storage, changes
        self._running_checksums: dict[Part, xxh3_64] = {}

    def append(self, log: Log, kind: str, data: bytes) -> Log:
        """The log with `data` at its end, stored but not yet in the manifest."""
        if not data:
            return log
        checksum = self._running_checksums.pop(log[-1], None) if log else None
        if checksum and all(self._changes.append(copy, data) for copy in self._storage.copies(log[-1].file)):
            checksum.update(data)
            kept, part = len(log) - 1, Part(log[-1].name, log[-1].size + len(data), checksum.hexdigest())
        else:
            kept = _parts_to_keep(log) if len(log) >= MOST_PARTS else len(log)
            checksum = xxh3_64(joined := read_log(self._storage, log[kept:]) + data)
            part = Part(f"{kind}.{secrets.token_hex(6)}", len(joined), checksum.hexdigest())
            for copy in self._storage.copies(part.file):
                self._changes.write(copy, joined)
        self._running_checksums[part] = checksum
        return (*log[:kept], part)


def _parts_to_keep(log: Log) -> int:
    """The first parts stay while each outweighs all after it, so small jobs never rewrite a large index."""
    rest = sum(part.size for part in log)
    for index, part in enumerate(log[: MOST_PARTS // 2]):
        if part.size <= (rest := rest - part.size):
            return index
    return MOST_PARTS // 2
