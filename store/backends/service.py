"""A store behind `featshard serve`."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from urllib3 import BaseHTTPResponse
from xxhash import xxh3_64, xxh3_64_hexdigest

from featshard.store.backends import protocol
from featshard.store.backends.cache import Cache
from featshard.store.backends.client import Client
from featshard.store.errors import DamagedStoreError
from featshard.store.layout import records
from featshard.store.layout.manifest import INDEX, Log, Manifest, Part, Shard, decode_manifest, shard_file
from featshard.store.snapshot import BaseSnapshot

REQUEST_BYTES = 16 << 20
CHUNK_BYTES = 1 << 20
Bytes = bytes | memoryview


class _Wanted(NamedTuple):
    cache_key: str
    size: int
    is_intact: Callable[[Bytes], bool]
    file: str


class RemoteSnapshot(BaseSnapshot):
    def __init__(self, client: Client, cache: Cache | None = None, manifest: Manifest | None = None) -> None:
        manifest = manifest or client.fetch(
            protocol.MANIFEST_ROUTE, lambda response: decode_manifest(response.read(), client.url)
        )
        super().__init__(client.url, manifest)
        self._client, self._cache = client, cache

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteSnapshot, (self._client, self._cache, self.manifest)

    def at(self, manifest: Manifest | None = None) -> Self:
        return type(self)(self._client, self._cache, manifest)

    def attachment(self, part: Part) -> Path:
        path = Path(self._downloads.name, part.name)
        path.write_bytes(self._read_log((part,)))
        return path

    def download(self, name: str, entry: Part | Shard, file: BinaryIO) -> None:
        """Copy a listed file, and check it."""

        def copy(response: BaseHTTPResponse) -> None:
            file.seek(0)
            file.truncate()
            checksum = xxh3_64()
            for chunk in response.stream(CHUNK_BYTES):
                checksum.update(chunk)
                file.write(chunk)
            if checksum.hexdigest() != entry.checksum:
                raise self._damaged(name)

        self._client.fetch(_file_route(name, entry.size), copy)

    @cached_property
    def _downloads(self) -> "tempfile.TemporaryDirectory[str]":
        return tempfile.TemporaryDirectory()

    def _read_log(self, log: Log) -> bytearray:
        def fetch(missing: list[int]) -> Iterator[Bytes]:
            for each in (wanted[index] for index in missing):
                yield from self._client.fetch(_file_route(each.file, each.size), partial(self._checked, [each]))

        wanted = [_Wanted(part.checksum, part.size, partial(_is_part, part), f"{INDEX}/{part.name}") for part in log]
        return bytearray().join(self._through_cache(wanted, fetch))

    def _fill(self, batch: records.Batch, version_id: str, locations: NDArray[Any]) -> None:
        def fetch(missing: list[int]) -> Iterator[Bytes]:
            step = min(protocol.MOST_IMAGES, max(1, REQUEST_BYTES // int(locations["size"].max())))
            for start in range(0, len(missing), step):
                rows = missing[start : start + step]
                spans = locations[rows][["shard", "offset", "size"]].astype(protocol.SPAN)
                check = partial(self._checked, [wanted[row] for row in rows])
                yield from self._client.fetch(f"{protocol.STORED_ROUTE}/{version_id}", check, spans.tobytes())

        shards, entries = self.manifest.series[version_id].shards, locations.tolist()
        wanted = [
            _Wanted(
                f"{shards[shard].checksum}@{at}", size, partial(records.is_intact, key), shard_file(version_id, shard)
            )
            for key, shard, at, size, _ in entries
        ]
        for row, data in enumerate(self._through_cache(wanted, fetch)):
            if not batch.read(row, entries[row][0], len(data), partial(_scatter, data)):
                raise self._damaged(wanted[row].file)

    def _through_cache(self, wanted: Sequence[_Wanted], fetch: Callable[[list[int]], Iterator[Bytes]]) -> list[Bytes]:
        cached = self._cache.get([each.cache_key for each in wanted]) if self._cache else []
        found: dict[int, Bytes] = {
            index: data for index, data in enumerate(cached) if data and wanted[index].is_intact(data)
        }
        if missing := [index for index in range(len(wanted)) if index not in found]:
            found.update(zip(missing, fetch(missing), strict=True))
            if self._cache:
                self._cache.put({wanted[index].cache_key: found[index] for index in missing})
        return [found[index] for index in range(len(wanted))]

    def _checked(self, wanted: Sequence[_Wanted], response: BaseHTTPResponse) -> list[Bytes]:
        body, ends = memoryview(response.read()), np.cumsum([each.size for each in wanted]).tolist()
        pieces: list[Bytes] = [body[end - each.size : end] for each, end in zip(wanted, ends, strict=True)]
        for each, piece in zip(wanted, pieces, strict=True):
            if not each.is_intact(piece):
                raise self._damaged(each.file)
        return pieces

    def _damaged(self, name: str) -> DamagedStoreError:
        return DamagedStoreError(
            f"{self.location} sends damaged bytes of {name}. Run `featshard repair` on the server."
        )


def _file_route(name: str, size: int) -> str:
    return f"{protocol.FILES_ROUTE}/{name}?size={size}"


def _is_part(part: Part, data: Bytes) -> bool:
    return xxh3_64_hexdigest(data) == part.checksum


def _scatter(data: Bytes, buffers: list[Any]) -> int:
    source, start = memoryview(data), 0
    for buffer in buffers:
        piece = source[start : start + len(buffer)]
        buffer[: len(piece)] = piece
        start += len(piece)
    return start
