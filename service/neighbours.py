"""Nearest images by the cosine of their global features.

Memory holds 64 bytes an image: the signs of random projections. They choose candidates, whose stored vectors
then decide the order.
"""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from featshard.store import FeatureStore
from featshard.store.layout.versions import Version
from featshard.store.per_shard import Index, PerShard
from featshard.store.similarity import cosines
from featshard.store.snapshot import Snapshot

BITS = 512
CANDIDATES = 1000
READ_AT_ONCE = 512


class Neighbours:
    def __init__(self) -> None:
        self._signs = PerShard(_signs_of_shard)

    def prepare(self, store: FeatureStore) -> Index[NDArray[np.uint64]] | None:
        return self._signs.of(store, group) if (group := vector_group(store)) else None

    def nearest(self, store: FeatureStore, image: str, count: int) -> list[tuple[str, float]]:
        position, group, index = store.position(image), vector_group(store), self.prepare(store)
        if not group or not index or index.places[position] < 0:
            return []
        vector = store.get(image, group)["features"]
        signs = _signs(vector[None])
        differences = np.zeros(index.records, np.int16)
        for start, each in index.pieces:
            np.bitwise_count(each ^ signs).sum(axis=0, out=differences[start : start + each.shape[1]])
        others = np.flatnonzero(index.places >= 0)
        others = others[others != position]
        if len(others) > CANDIDATES:
            others = others[differences[index.places[others]].argpartition(CANDIDATES)[:CANDIDATES]]
        ids = store.ids_at(np.sort(others).tolist())
        vectors = store.batch(ids, group)["features"]
        closeness = cosines(vectors, np.broadcast_to(vector, vectors.shape))
        return [(ids[each], float(closeness[each])) for each in np.argsort(-closeness, kind="stable")[:count]]


def vector_group(store: FeatureStore) -> str | None:
    """The first set's global features."""
    fields = ((group, field) for group in store.groups("global") for field in store.version(group).fields)
    vectors = ((group, field) for group, field in fields if len(field.shape) == 1 and not field.is_variable)
    return next((group for group, field in vectors if field.name == "features"), None)


def _signs_of_shard(snapshot: Snapshot, version: Version, entries: NDArray[Any]) -> NDArray[np.uint64]:
    parts = (entries[start : start + READ_AT_ONCE] for start in range(0, len(entries), READ_AT_ONCE))
    return np.hstack([_signs(snapshot.read_batch(version.id, part).arrays()["features"]) for part in parts])


def _signs(vectors: NDArray[Any]) -> NDArray[np.uint64]:
    """(BITS / 64, vectors)"""
    positive = vectors.astype(np.float32) @ _directions(vectors.shape[1]) > 0
    return np.ascontiguousarray(np.packbits(positive, axis=1).view(np.uint64).T)


@cache
def _directions(width: int) -> NDArray[np.float32]:
    return np.random.default_rng(0).standard_normal((width, BITS), np.float32)
