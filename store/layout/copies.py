"""The manifest and the index are kept twice, since they cannot be computed again. This reads an intact copy."""

import re
from collections.abc import Callable, Iterator
from functools import partial

from xxhash import xxh3_64_hexdigest

from featshard.store.backends.storage import Read, ReadInto, Storage, tried_again
from featshard.store.errors import MISSING, DamagedStoreError, NoStoreError
from featshard.store.layout.manifest import MANIFEST, Log, Manifest, Part, decode_manifest
from featshard.store.presence import exists

Problems = dict[str, str]  # by the name of a copy
_HOST_AND_PORT = re.compile(r".+:\d{1,5}")


def read_manifest(storage: Storage) -> Manifest:
    return next(intact_manifests(storage, {}))


def intact_manifests(storage: Storage, problems: Problems) -> Iterator[Manifest]:
    try:
        yield from _intact(
            storage, MANIFEST, lambda copy: decode_manifest(storage.read(copy), storage.location), problems
        )
    except DamagedStoreError:
        if set(problems.values()) != {MISSING}:
            raise
        cause = "it does not exist" if (folder := storage.path("")) and not exists(folder) else f"it has no {MANIFEST}"
        if folder and not exists(folder) and _HOST_AND_PORT.fullmatch(folder.name):
            cause += f". For a service, write http://{folder.name}"
        raise NoStoreError(f"{storage.location} is not a feature store: {cause}.") from None


def read_log(storage: Storage, log: Log) -> bytearray:
    data, end = bytearray(sum(part.size for part in log)), 0
    for part in log:
        next(intact_parts(storage, part, {}, memoryview(data)[end : (end := end + part.size)]))
    return data


def intact_parts(storage: Storage, part: Part, problems: Problems, into: memoryview | None = None) -> Iterator[str]:
    """Reads each copy in turn, and gives the names of the intact ones."""
    buffer = into or memoryview(bytearray(part.size))

    def take(read_into: ReadInto) -> bool:
        return read_into([buffer]) == part.size and xxh3_64_hexdigest(buffer) == part.checksum

    def read(copy: str) -> str:
        storage.read_spans([Read(copy, part.checksum, [(0, part.size, take)])])
        return copy

    return _intact(storage, part.file, read, problems)


def _intact[T](storage: Storage, name: str, read: Callable[[str], T], problems: Problems) -> Iterator[T]:
    """What each intact copy gives. The others are added to `problems`, and it raises if that is all of them."""
    for copy in (copies := storage.copies(name)):
        try:
            yield tried_again(partial(read, copy))
        except DamagedStoreError as error:
            problems[copy] = error.problem
    if problems.keys() >= set(copies):
        said = ", and ".join(f"{copy} {problems[copy]}" for copy in copies)
        raise DamagedStoreError(f"{storage.location} is damaged: {said}. Restore one copy from a backup.")
