"""Append-only index files. The manifest says how many bytes of each count, so a reader never sees a
half-written entry, and publishing costs the same however large the store is."""

import secrets
from pathlib import Path

from xxhash import xxh3_64, xxh3_64_hexdigest

from featshard.store.errors import DamagedStoreError
from featshard.store.files import sync
from featshard.store.manifest import INDEX, Log, Part

MOST_PARTS = 32


def read_log(root: Path, log: Log) -> bytearray:
    data = bytearray(sum(part.size for part in log))
    rest = memoryview(data)
    for part in log:
        path = root / INDEX / part.name
        try:
            with path.open("rb") as file:
                file.readinto(rest[: part.size])
        except FileNotFoundError:
            raise DamagedStoreError(f"{path} is missing.") from None
        if xxh3_64_hexdigest(rest[: part.size]) != part.checksum:
            raise DamagedStoreError(f"{path} is damaged: its checksum differs from the manifest's.")
        rest = rest[part.size :]
    return data


class LogWriter:
    """Extends only files that it began itself, so a copy of the store made with hard links stays apart."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._running_checksums: dict[Part, xxh3_64] = {}

    def append(self, log: Log, kind: str, data: bytes) -> Log:
        """The log with `data` at its end, on the disk but not yet in the manifest."""
        if not data:
            return log
        if log and log[-1] in self._running_checksums:
            *earlier, last = log
            name, size, checksum = last.name, last.size, self._running_checksums.pop(last)
        else:
            earlier = list(log)
            if len(earlier) >= MOST_PARTS:
                earlier, data = [], bytes(read_log(self._root, log)) + data
            name, size, checksum = f"{kind}.{secrets.token_hex(6)}", 0, xxh3_64()
        path = self._root / INDEX / name
        path.parent.mkdir(exist_ok=True)
        with path.open("ab") as file:
            file.write(data)
        sync(path)
        checksum.update(data)
        part = Part(name, size + len(data), checksum.hexdigest())
        self._running_checksums[part] = checksum
        return (*earlier, part)
