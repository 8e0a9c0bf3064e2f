"""Notices an import or a copy from another network than the store's, when nobody has named either.

Each network has channels that are large in nearly every picture, so two samples of its features have much the same
channel means. Those of two networks are unrelated.
"""

from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from featshard.store import FeatureStore
from featshard.store.errors import ConflictError
from featshard.store.layout.records import Arrays
from featshard.store.layout.versions import IMPORTED
from featshard.store.upkeep.copy.clashes import clash_of_version
from featshard.store.upkeep.copy.shares import Share

UNKNOWN_DETECTOR = "unknown"
IMAGES_COMPARED = 15
FEWEST_IMAGES, FEWEST_CHANNELS = 4, 256  # with fewer, chance can make any correlation
ALIKE, UNRELATED = 0.15, 0.06  # two samples of five published bottom-up rows correlate at 0.56


def refuse_another_network(path: Path, rows: Sequence[Mapping[str, Arrays]], store: FeatureStore) -> None:
    """`rows` are the first of the file at `path`, by group."""
    for group in set(store.groups()).intersection(*rows):
        stored = store.get_many(list(islice(store.ids(group), len(rows))), group)
        if _are_unrelated(stored, [row[group] for row in rows]):
            raise ConflictError(
                f"The {group} in {path} seem to come from another network than those in {store.location}. "
                "Import them into a new store. If the network is the same, pass --detector unknown."
            )


def refuse_other_networks(shares: Sequence[Share]) -> None:
    first: dict[str, tuple[str, list[Arrays]]] = {}
    for share in shares:
        for version_id, version in share.versions.items():
            if version.recipe.get(IMPORTED, {}).get("detector") != UNKNOWN_DETECTOR:
                continue
            if not len(locations := share.records(version_id)[:IMAGES_COMPARED]):
                continue
            here, rows = share.snapshot.location, share.snapshot.read_batch(version_id, locations).records()
            there, others = first.setdefault(version.id, (here, rows))
            if others is not rows and _are_unrelated(others, rows):
                raise clash_of_version(
                    f"The {version.group} that were imported into {there} and into {here} seem to come from "
                    "different networks.",
                    share.snapshot,
                    version_id,
                )


def _are_unrelated(first: Sequence[Arrays], second: Sequence[Arrays]) -> bool:
    ours, theirs = _channel_means(first), _channel_means(second)
    if min(len(ours), len(theirs)) < FEWEST_IMAGES or ours.shape[1] < FEWEST_CHANNELS:
        return False
    within = min(_correlation(each[::2], each[1::2]) for each in (ours, theirs))
    return within > ALIKE and _correlation(ours, theirs) < UNRELATED


def _channel_means(images: Sequence[Arrays]) -> NDArray[Any]:
    arrays = (image["features"] for image in images if image["features"].size)
    return np.array([each.reshape(-1, each.shape[-1]).mean(axis=0, dtype=np.float32) for each in arrays])


def _correlation(first: NDArray[Any], second: NDArray[Any]) -> float:
    """Of ranks, since a few channels are far larger than the rest."""
    return float(np.corrcoef([each.mean(axis=0).argsort().argsort() for each in (first, second)])[0, 1])
