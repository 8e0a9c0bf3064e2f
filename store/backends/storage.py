"""What a place must offer to keep a store: files by name, such as `index/ids.0ec49d2d15c5`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from featshard.store.errors import DIFFERS, DamagedStoreError, FeatshardError
from featshard.store.layout.manifest import MANIFEST, Manifest, copies

TRIES = 3
ReadInto = Callable[[list[Any]], int]  # fills buffers from the start of a span, like `os.readv`
Span = tuple[int, int, Callable[[ReadInto], bool]]  # offset, size, and a taker that says whether the bytes are intact


class Read(NamedTuple):
    file: str
    checksum: str  # of the file, by which a cache knows it
    spans: list[Span]


class Storage(ABC):
    """It can be shared between threads, forked and pickled. A lost or unreadable file raises `self.damaged(…)`."""

    location: str
    seconds_between_looks = 0.0  # of an open reader at `stamp`, to learn of removals

    @abstractmethod
    def read(self, name: str) -> bytes:
        """A copy of the manifest, as it is now."""

    @abstractmethod
    def read_spans(self, reads: Iterable[Read]) -> None:
        """Hand each span to its taker, one at a time and in any order. Raises if a taker refuses one."""

    def size(self, name: str) -> int | None:
        """None if only reading the file can tell."""
        return None

    def changing(self, patience: float) -> AbstractContextManager["Changes"]:
        """A hold that keeps other writers out, since they would give their shards the same names: a lock, or a lease.
        It waits `patience` seconds for another's to end, and then raises StoreBusyError."""
        raise FeatshardError(
            f"{self.location} is read-only. To change that store, run this on its server, with the store's folder. "
            "`featshard copy` makes a store of your own that you can write to."
        )

    def copies(self, name: str) -> tuple[str, ...]:
        return copies(name)

    def changed_checksums(self) -> dict[str, str]:
        """By name, those of the shards that it does not give out exactly as the manifest lists them."""
        return {}

    def stamp(self) -> object:
        """Changes when the manifest does."""
        return self.read(MANIFEST)

    def keep_to(self, manifest: Manifest) -> None:  # noqa: B027
        """Told of each manifest that is used, so that a cache can drop what has been removed."""

    def path(self, name: str) -> Path | None:
        """Where the file is, if it is on this machine."""
        return None

    def damaged(self, name: str, problem: str = DIFFERS) -> DamagedStoreError:
        return DamagedStoreError(f"{self.location}/{name} {problem}. `featshard repair` mends it.", problem)


class Changes(ABC):
    """A writer's hold on a storage. Each change is durable once its method returns."""

    def __init__(self, scratch: Path, *, last_writer_was_killed: bool = False) -> None:
        self.scratch = scratch  # an empty local folder, which lasts as long as the hold
        self.last_writer_was_killed = last_writer_was_killed

    @abstractmethod
    def put(self, name: str, draft: Path) -> None:
        """Store a file of the scratch folder, whole or not at all, and remove it there."""

    @abstractmethod
    def commit(self, manifest: bytes) -> None:
        """Replace each copy of the manifest at once. If a lease can run out, only while no rival has done so."""

    @abstractmethod
    def delete(self, name: str) -> None:
        """It may be gone already."""

    @abstractmethod
    def names(self) -> Iterable[str]:
        """Every shard and index file, whether the manifest lists it or not."""

    def append(self, name: str, data: bytes) -> bool:
        """False if files cannot grow here."""
        return False

    def write(self, name: str, data: bytes | bytearray) -> None:
        (draft := self.scratch / "draft").write_bytes(data)
        self.put(name, draft)


def tried_again[T](read: Callable[[], T]) -> T:
    """Bytes may have been spoiled only on their way."""
    for _ in range(TRIES - 1):
        with suppress(DamagedStoreError):
            return read()
    return read()
