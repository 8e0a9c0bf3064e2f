"""Which of a store's images are the same photograph."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import pairwise

import numpy as np
from xxhash import xxh3_128_digest

from featshard.store.layout.records import CHECKSUM_SIZE
from featshard.store.reader import FeatureStore
from featshard.store.snapshot import Snapshot, on_latest

_SAMPLE_BYTES = 512
_IMAGES_AT_ONCE = 4096


def fingerprints(store: FeatureStore, ids: Iterable[str]) -> dict[str, bytes]:
    """Equal for copies: images whose files have the same bytes or, if they were imported, the same features."""
    infos, found = {image: store.image(image) for image in ids}, dict[str, bytes]()
    imported = {info.id for info in infos.values() if info.path is None}  # their digests take in their ids
    for group in ("regions", "grid"):
        if imported and group in store.groups():
            images = [image for image in store.ids(group) if image in imported]
            imported.difference_update(images)
            found |= _of_features(store, images, group)
    return {image: found.get(info.id, info.digest) for image, info in infos.items()}


def _of_features(store: FeatureStore, images: Sequence[str], group: str) -> dict[str, bytes]:
    """Only for the few records that begin like another, so that the rest need not be read."""
    starts = on_latest(store.snapshot, partial(_starts, store.version(group).id, images))
    counts = Counter(starts)
    return {
        image: xxh3_128_digest(store.get(image, group)["features"].tobytes())
        for image, start in zip(images, starts, strict=True)
        if counts[start] > 1
    }


def _starts(version_id: str, images: Sequence[str], snapshot: Snapshot) -> list[bytes]:
    positions = list(map(snapshot.catalog.resolve, images))
    locations = snapshot.locations(version_id).entries[snapshot.places(version_id, positions)]
    digests: list[bytes] = []
    for first in range(0, len(locations), _IMAGES_AT_ONCE):
        some = locations[first : first + _IMAGES_AT_ONCE]
        sizes = np.minimum(some["size"] - CHECKSUM_SIZE, _SAMPLE_BYTES)
        data = snapshot.read_bytes(version_id, some["shard"], some["offset"] + CHECKSUM_SIZE, sizes)
        digests += (xxh3_128_digest(data[start:end]) for start, end in pairwise([0, *sizes.cumsum().tolist()]))
    return digests
