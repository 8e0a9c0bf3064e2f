"""The store as one manifest describes it, wherever it is kept. The index is read when it is first needed."""

import tempfile
import unicodedata
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from xxhash import xxh3_64

from featshard.store.backends.opening import Location, open_storage
from featshard.store.backends.storage import Read, ReadInto, Span, Storage, tried_again
from featshard.store.errors import DamagedStoreError, NoStoreError
from featshard.store.layout import records
from featshard.store.layout.catalog import Catalog
from featshard.store.layout.copies import intact_parts, read_log, read_manifest
from featshard.store.layout.locations import Locations
from featshard.store.layout.manifest import Manifest, Part, Shard, shard_file
from featshard.store.layout.versions import Version

type Numbers = NDArray[np.integer[Any]]
PIECE_BYTES = 4 << 20


class Failure(msgspec.Struct, frozen=True):
    """An input that gave no features."""

    id: str
    path: str
    reason: str
    killed_worker: bool = False


class Snapshot:
    def __init__(self, location: Location | Storage, manifest: Manifest | None = None) -> None:
        self.storage = open_storage(location)
        self.location, self.manifest = self.storage.location, manifest or read_manifest(self.storage)
        self._locations: dict[str, Locations] = {}
        self.storage.keep_to(self.manifest)

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshot, (self.storage, self.manifest)

    def loaded(self) -> "Snapshot":
        """With its catalog and its failures in memory, where a writer cannot remove them."""
        len(self.catalog)
        with suppress(DamagedStoreError):  # it is raised for those who ask for them
            len(self._failure_lines)
        return self

    def for_whole_files(self) -> "Snapshot":
        """With the checksum that each shard has as this place gives it out."""
        changed, series = self.storage.changed_checksums(), {}
        for id_, each in self.manifest.series.items():
            checksums = {n: changed.get(shard_file(id_, n), shard.checksum) for n, shard in each.shards.items()}
            series[id_] = replace(each, shards={n: replace(each.shards[n], checksum=checksums[n]) for n in checksums})
        return Snapshot(self.storage, replace(self.manifest, series=series)) if changed else self

    def newer(self) -> "Snapshot | None":
        """The present state, if the store has changed since this snapshot."""
        latest = Snapshot(self.storage)
        return None if latest.manifest.state == self.manifest.state else latest

    @cached_property
    def catalog(self) -> Catalog:
        ids, images = (read_log(self.storage, log) for log in (self.manifest.ids, self.manifest.images))
        return Catalog(ids, images, self.manifest.sources)

    @cached_property
    def folded_ids(self) -> NDArray[Any]:
        return np.array(folded(self.catalog.joined_ids()).split("\0")[:-1], np.dtypes.StringDType())

    def failures(self) -> list[Failure]:
        return msgspec.json.Decoder(Failure).decode_lines(self._failure_lines)

    def attachment(self, part: Part) -> Path:
        """A checked file on this machine."""
        name = next(intact_parts(self.storage, part, {}, content := memoryview(bytearray(part.size))))
        if (path := self.storage.path(name)) is None:
            (path := Path(self._downloads.name, part.name)).write_bytes(content)
        return path

    def locations(self, version_id: str) -> Locations:
        if version_id not in self._locations:
            series = self.manifest.series[version_id]
            self._locations[version_id] = Locations(read_log(self.storage, series.locations), series.shards)
        return self._locations[version_id]

    def places(self, version_id: str, positions: Any = slice(None)) -> NDArray[np.intp]:
        """For every image or for some, the index of its record in the version's locations, or -1."""
        return self.locations(version_id).find(self.catalog.keys(self.manifest.series[version_id].version, positions))

    def has_records(self, versions: Iterable[Version]) -> NDArray[np.bool_]:
        """For every image, whether it has a record in each of these versions."""
        found = np.ones(len(self.catalog), bool)
        for version in versions:
            found &= version.id in self.manifest.series and self.places(version.id) >= 0
        return found

    def read_batch(self, version_id: str, locations: NDArray[Any]) -> records.Batch:
        fields = self.manifest.series[version_id].version.fields
        batch = records.Batch(fields, len(locations), int(locations["rows"].max(initial=0)))
        by_shard: dict[int, list[Span]] = defaultdict(list)
        for row, (key, shard, offset, size, _) in enumerate(locations.tolist()):
            by_shard[shard].append((offset, size, partial(batch.read, row, key, size)))
        self._read_spans(version_id, by_shard)
        return batch

    def read(self, version_id: str, location: tuple[bytes, int, int, int, int]) -> records.Record:
        """One record as it is stored, checked."""
        key, shard, offset, size, rows = location
        data = self.read_bytes(version_id, *np.array([[shard], [offset], [size]])).tobytes()
        if not records.is_intact(key, data):
            raise self.storage.damaged(shard_file(version_id, shard))
        return records.Record(key, data, rows)

    def read_many(self, version_id: str, locations: NDArray[Any]) -> Iterator[records.Record]:
        """Like `read` for each, with few requests."""
        pieces = locations["size"].cumsum(dtype=np.int64) // PIECE_BYTES
        for some in np.split(locations, np.flatnonzero(np.diff(pieces)) + 1):
            data, end = self.read_bytes(version_id, some["shard"], some["offset"], some["size"]), 0
            for location in some.tolist():
                key, _, _, size, rows = location
                record = data[end : (end := end + size)].tobytes()
                is_intact = records.is_intact(key, record)
                yield records.Record(key, record, rows) if is_intact else self.read(version_id, location)

    def read_bytes(self, version_id: str, shards: Numbers, offsets: Numbers, sizes: Numbers) -> memoryview:
        """Spans of listed shards, joined and unchecked: for a receiver who checks."""
        listed = series.shards if (series := self.manifest.series.get(version_id)) else {}
        data, end = np.empty(sizes.sum(dtype=np.int64), np.uint8).data, 0
        by_shard: dict[int, list[Span]] = defaultdict(list)
        for shard, offset, size in zip(shards.tolist(), offsets.tolist(), sizes.tolist(), strict=True):
            if shard not in listed or offset + size > listed[shard].size:
                raise DamagedStoreError("The store no longer lists these bytes.")
            by_shard[shard].append((offset, size, partial(_fill, data[end : (end := end + size)])))
        self._read_spans(version_id, by_shard)
        return data

    def peek(self, version: Version, locations: NDArray[Any], *fields: str) -> list[NDArray[Any]]:
        """Where each record's values end, then these fields, joined: lists of one length, such as labels and scores.
        It skips the features, and so the checksum: use it to find images, never to hand out values."""
        read, names = partial(self.read_bytes, version.id, locations["shard"]), [each.name for each in version.fields]
        offsets = locations["offset"].astype(np.int64) + records.CHECKSUM_SIZE
        sizes = np.frombuffer(read(offsets, np.full_like(offsets, 4 * len(names))), "<u4").reshape(-1, len(names))
        is_sound = sizes.sum(axis=1) + records.CHECKSUM_SIZE + 4 * len(names) == locations["size"]
        sizes = sizes * is_sound[:, None]  # damaged sizes must not lead into other records, or out of the file
        starts = offsets[:, None] + 4 * len(names) + sizes.cumsum(axis=1, dtype=np.int64) - sizes
        types = {at: np.dtype(version.fields[at].dtype) for at in map(names.index, fields)}
        lengths = np.min([locations["rows"], *(sizes[:, at] // each.itemsize for at, each in types.items())], axis=0)
        joined = (np.frombuffer(read(starts[:, at], lengths * each.itemsize), each) for at, each in types.items())
        return [lengths.cumsum(dtype=np.int64), *joined]

    def file(self, name: str) -> Part | Shard:
        if name not in self.manifest.files:
            raise DamagedStoreError("The store no longer lists this file.")
        return self.manifest.files[name]

    def stream(self, name: str) -> Iterator[memoryview]:
        """A listed file. One of the index comes in one piece; damage to a shard is raised after the last."""
        if isinstance(entry := self.file(name), Part):
            yield memoryview(read_log(self.storage, (entry,)))
            return
        checksum = xxh3_64()
        for offset in range(0, entry.size, PIECE_BYTES):
            piece = np.empty(min(PIECE_BYTES, entry.size - offset), np.uint8).data
            self.storage.read_spans([Read(name, entry.checksum, [(offset, len(piece), partial(_fill, piece))])])
            checksum.update(piece)
            yield piece
        if checksum.hexdigest() != entry.checksum:
            raise self.storage.damaged(name)

    def check_size(self, name: str) -> None:
        """The quick check, which finds a lost or cut file without reading it."""
        if (size := self.storage.size(name)) not in (None, self.file(name).size):
            raise self.storage.damaged(name, f"has {size} bytes instead of {self.file(name).size}")

    def check_sizes(self, version_id: str) -> None:
        for number in self.manifest.series[version_id].shards:
            self.check_size(shard_file(version_id, number))

    def check_reachable(self) -> None:
        """Raises if all of its shards are lost, as when their disk is not mounted."""
        shards = [name for name, entry in self.manifest.files.items() if isinstance(entry, Shard)]
        if shards and all(self.problem_of(name, by_size_alone=True) for name in shards) and not self.newer():
            raise DamagedStoreError(f"{self.location} has none of its shards.")

    def problem_of(self, name: str, by_size_alone: bool = False) -> str | None:
        """How a listed file is damaged, if it is."""
        try:
            self.check_size(name)
            deque(() if by_size_alone else self.stream(name), maxlen=0)
        except DamagedStoreError as error:
            return error.problem
        return None

    def _read_spans(self, version_id: str, by_shard: dict[int, list[Span]]) -> None:
        shards = self.manifest.series[version_id].shards if by_shard else {}
        reads = [Read(shard_file(version_id, each), shards[each].checksum, spans) for each, spans in by_shard.items()]
        tried_again(partial(self.storage.read_spans, reads))

    @cached_property
    def _failure_lines(self) -> bytearray:
        return read_log(self.storage, self.manifest.failures)

    @cached_property
    def _downloads(self) -> "tempfile.TemporaryDirectory[str]":
        return tempfile.TemporaryDirectory()


def failure_lines(failures: Iterable[Failure]) -> bytes:
    return msgspec.json.Encoder().encode_lines(failures)


def snapshot_if_any(location: Location) -> Snapshot | None:
    with suppress(NoStoreError):
        return Snapshot(location)
    return None


def on_latest[T](snapshot: Snapshot, work: Callable[[Snapshot], T]) -> T:
    """Run `work`, and again on the store's present state if a writer removed a file from under it."""
    while True:
        try:
            return work(snapshot)
        except DamagedStoreError:
            if (newer := snapshot.newer()) is None:
                raise
            snapshot = newer


def folded(text: str) -> str:
    return unicodedata.normalize("NFC", text.casefold())


def _fill(buffer: memoryview, read_into: ReadInto) -> bool:
    return read_into([buffer]) == len(buffer)
