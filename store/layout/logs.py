"""Append-only index files, each kept twice. The manifest says how many bytes of each count, so a reader
never sees a half-written entry, and publishing costs the same however large the store is."""

import secrets
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64

from featshard.store.backends.storage import Changes, Storage
from featshard.store.errors import DamagedStoreError
from featshard.store.layout.copies import read_log
from featshard.store.layout.manifest import Log, Part

MOST_PARTS = 32  # small ones at the end of a log
PART_BYTES = 4 << 20  # so that a removal writes little of a large index again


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
        if (
            checksum
            and log[-1].size + len(data) <= PART_BYTES
            and all(self._changes.append(copy, data) for copy in self._storage.copies(log[-1].file))
        ):
            checksum.update(data)
            part = Part(log[-1].name, log[-1].size + len(data), checksum.hexdigest())
            self._running_checksums[part] = checksum
            return (*log[:-1], part)
        kept = _parts_to_keep(log)
        return log[:kept] + self._in_parts(kind, read_log(self._storage, log[kept:]) + data)

    def cut(self, log: Log, kind: str, starts: NDArray[Any], ends: NDArray[Any]) -> Log:
        """The log without these ranges of bytes, which do not overlap. Only the parts that had any are written again,
        and those to which a killed writer had added something."""
        kept: list[Part] = []
        end = 0
        for part in log:
            start, end = end, end + part.size
            if (inside := (starts < end) & (ends > start)).any() or not self._has_its_size(part):
                steps = np.zeros(part.size + 1, np.int8)
                np.add.at(steps, np.maximum(starts[inside] - start, 0), 1)
                np.add.at(steps, np.minimum(ends[inside] - start, part.size), -1)
                data = np.frombuffer(read_log(self._storage, (part,)), np.uint8)
                kept += self._in_parts(kind, data[steps.cumsum(dtype=np.int8)[:-1] == 0].tobytes())
            else:
                kept.append(part)
        return tuple(kept)

    def whole(self, kind: str, data: bytes | bytearray) -> Part:
        part = Part(f"{kind}.{secrets.token_hex(6)}", len(data), (checksum := xxh3_64(data)).hexdigest())
        for copy in self._storage.copies(part.file):
            self._changes.write(copy, data)
        self._running_checksums[part] = checksum
        return part

    def _in_parts(self, kind: str, data: bytes | bytearray) -> Log:
        return tuple(self.whole(kind, data[start : start + PART_BYTES]) for start in range(0, len(data), PART_BYTES))

    def _has_its_size(self, part: Part) -> bool:
        try:
            return all(self._storage.size(copy) in (None, part.size) for copy in self._storage.copies(part.file))
        except DamagedStoreError:
            return False


def _parts_to_keep(log: Log) -> int:
    """The small parts at the end are joined once there are many. The first of them stay while each outweighs all
    after it, so small jobs write little again."""
    first = max((index + 1 for index, part in enumerate(log) if part.size >= PART_BYTES // 2), default=0)
    if len(log) - first < MOST_PARTS:
        return len(log)
    rest = sum(part.size for part in log[first:])
    for index, part in enumerate(log[first : first + MOST_PARTS // 2], first):
        if part.size <= (rest := rest - part.size):
            return index
    return first + MOST_PARTS // 2
