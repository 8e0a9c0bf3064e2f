"""Any group as a table with a row for each image, read from the store a few rows at a time."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from featshard.store.layout.catalog import ImageEntry
from featshard.store.layout.records import Arrays
from featshard.store.layout.versions import Field, Version
from featshard.store.reader import FeatureStore

CHUNK_BYTES = 16 << 20  # as stored
CHUNK_IMAGES = 20_000


class Chunk(NamedTuple):
    images: list[ImageEntry]
    records: list[Arrays]


class Table:
    def __init__(
        self, store: FeatureStore, version: Version, ids: Sequence[str], on_progress: Callable[[int, int], None]
    ) -> None:
        self.version, self.length = version, len(ids)
        self.most_rows = store.most_rows(ids, version.id)
        self._store, self._ids, self._on_progress = store, ids, on_progress

    def chunks(self) -> Iterator[Chunk]:
        step = min(max(CHUNK_BYTES // max(self.version.largest_record(self.most_rows), 1), 1), CHUNK_IMAGES)
        for start in range(0, self.length, step):
            ids = self._ids[start : start + step]
            images = [self._store.snapshot.catalog.entry(self._store.position(image)) for image in ids]
            yield Chunk(images, self._store.get_many(ids, self.version.id))
            self._on_progress(start + len(ids), self.length)


def outside_type(field: Field) -> np.dtype[Any]:
    """Many programs cannot read float16, or cannot compute with it."""
    return np.dtype("float32" if field.dtype == "float16" else field.dtype)
