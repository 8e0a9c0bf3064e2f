"""What places across a network share: they fetch spans, and a cache may keep them."""

import io
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest
from typing import NamedTuple

from featshard.store.backends.cache import Cache, cache_key
from featshard.store.backends.storage import Read, ReadInto, Storage
from featshard.store.layout.manifest import Manifest, Shard


class Piece(NamedTuple):
    file: str
    cache_key: str
    offset: int
    size: int
    take: Callable[[ReadInto], bool]


class RemoteStorage(Storage):
    seconds_between_looks = 5.0

    def __init__(self, url: str, token: str | None, cache: Cache | None) -> None:
        self.location, self._cache = url.rstrip("/"), cache
        self._store_id, self._removals = "", 0

    @abstractmethod
    def fetch(self, pieces: Sequence[Piece]) -> Iterable[bytes | memoryview]:
        """Their bytes, in order, by as few or as many requests as suits the place."""

    def keep_to(self, manifest: Manifest) -> None:
        if manifest.id != self._store_id:
            self._store_id, self._removals = manifest.id, 0
        if self._cache and manifest.removals > self._removals:
            self._removals = manifest.removals
            clean = (x for x in manifest.files.values() if not (isinstance(x, Shard) and x.holds_removed))
            self._cache.erase_others(manifest.id, manifest.removals, {file.checksum for file in clean})

    def read_spans(self, reads: Iterable[Read]) -> None:
        wanted = [
            Piece(file, cache_key(self._store_id, checksum, span[0]), *span)
            for file, checksum, spans in reads
            for span in spans
        ]
        cached = self._cache.get([piece.cache_key for piece in wanted]) if self._cache else []
        wanted = [piece for piece, data in zip_longest(wanted, cached) if not (data and _give(piece, data))]
        fetched = list(zip(wanted, self.fetch(wanted), strict=True)) if wanted else []
        for piece, data in fetched:
            if not _give(piece, data):
                raise self.damaged(piece.file)
        if self._cache and fetched:
            self._cache.put({piece.cache_key: data for piece, data in fetched})


def _give(piece: Piece, data: bytes | memoryview) -> bool:
    return len(data) == piece.size and piece.take(lambda buffers: sum(map(io.BytesIO(data).readinto, buffers)))
