"""Trained concept detectors. One knows which images it learned from, and a subset must not tell of the others."""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from featshard.store.layout.attachments import ATTACHMENT, Folds, folds_of, for_set, with_folds
from featshard.store.layout.copies import read_log
from featshard.store.layout.locations import KEY, key_prefixes
from featshard.store.upkeep.copy.shares import Share


def joined_detectors(shares: Sequence[Share]) -> dict[str, bytes]:
    """By the version's id in the copy. The first share is the target's own."""
    detectors: dict[str, bytes] = {}
    wanted = {version.id for share in shares[1:] for version in share.versions.values()}
    for share in shares:
        for version_id, version in share.versions.items():
            part = share.snapshot.manifest.series[version_id].attachments.get(ATTACHMENT)
            if part is None or version.id not in wanted or not len(share.records(version_id)):
                continue
            folds = folds_of(file := bytes(read_log(share.snapshot.storage, (part,))))
            if share is not shares[0]:
                folds = _of_share(folds, share)
            if version.id in detectors:
                folds = folds_of(file := detectors[version.id]) | folds
            elif version.id != version_id:
                file = for_set(file, version.feature_set)
            detectors[version.id] = with_folds(file, folds)
    return detectors


def _of_share(folds: Folds, share: Share) -> Folds:
    """Never what an image held before an edit: the copy does not know that, so a removal there would miss it.
    A borrowed detector's images were never in the source, and a whole copy keeps them."""
    contents = key_prefixes(np.frombuffer(b"".join(folds), KEY))
    kept = np.isin(contents, key_prefixes(share.rows["content"]))
    if share.is_whole:
        kept |= ~np.isin(contents, key_prefixes(share.snapshot.catalog.history["content"]))
    return dict(compress(folds.items(), kept))
