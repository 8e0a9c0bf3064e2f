"""Append-only index files, each kept twice. The manifest says how many bytes of each count, so a reader
never sees a half-written entry, and publishing costs the same however large the store is."""

import secrets
from pathlib import Path

from xxhash import xxh3_64, xxh3_64_hexdigest

from featshard.store.errors import DamagedStoreError
from featshard.store.files import read_problem, replace_durably, sync
from featshard.store.layout.manifest import INDEX, Log, Part, copies

MOST_PARTS = 32


def read_log(root: Path, log: Log) -> bytearray:
    data = bytearray(sum(part.size for part in log))
    rest = memoryview(data)
    for part in log:
        read_part(root, part, rest[: part.size])
        rest = rest[part.size :]
    return data


def read_part(root: Path, part: Part, into: memoryview) -> Path:
    """From the first intact copy, whose path it returns."""
    problems = []
    for path in copies(root, f"{INDEX}/{part.name}"):
        if not (problem := _read_copy(path, part, into)):
            return path
        problems.append(f"{path} {problem}")
    raise DamagedStoreError(f"{', and '.join(problems)}. Restore one of them from a backup.")


def damaged_copies(root: Path, part: Part) -> dict[Path, str]:
    into = memoryview(bytearray(part.size))
    problems = {path: _read_copy(path, part, into) for path in copies(root, f"{INDEX}/{part.name}")}
    return {path: problem for path, problem in problems.items() if problem}


def restore_copies(root: Path, part: Part, scratch: Path) -> None:
    for path in damaged_copies(root, part):
        draft = scratch / part.name
        draft.write_bytes(read_log(root, (part,)))
        replace_durably(draft, path)


def _read_copy(path: Path, part: Part, into: memoryview) -> str | None:
    try:
        with path.open("rb") as file:
            size = file.readinto(into)
    except OSError as error:
        return read_problem(error)
    return None if size == part.size and xxh3_64_hexdigest(into) == part.checksum else "differs from its checksum"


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
                kept = _parts_to_keep(log)
                earlier, data = earlier[:kept], bytes(read_log(self._root, log[kept:])) + data
            name, size, checksum = f"{kind}.{secrets.token_hex(6)}", 0, xxh3_64()
        for path in copies(self._root, f"{INDEX}/{name}"):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                file.write(data)
            sync(path)
            for folder in () if size else path.parents[:2]:
                sync(folder)
        checksum.update(data)
        part = Part(name, size + len(data), checksum.hexdigest())
        self._running_checksums[part] = checksum
        return (*earlier, part)


def _parts_to_keep(log: Log) -> int:
    """The first parts stay while each outweighs all after it, so small jobs never rewrite a large index."""
    rest = sum(part.size for part in log)
    for index, part in enumerate(log[: MOST_PARTS // 2]):
        if part.size <= (rest := rest - part.size):
            return index
    return MOST_PARTS // 2
