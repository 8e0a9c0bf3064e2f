"""A file that has moved since one store saw it is still one image, under the id that the other store has for it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from featshard.store.layout.catalog import ImageEntry, id_hashes
from featshard.store.stamps import NEVER_SEEN
from featshard.store.upkeep.copy.shares import Share

Claim = tuple[Share, int]  # an image that had the id once


def following_moves(shares: Sequence[Share]) -> list[Share]:
    claims: dict[str, list[Claim]] = defaultdict(list)
    for share in shares:
        for index, old_ids in share.old_ids.items():
            for old_id in old_ids:
                claims[old_id].append((share, index))
    hashes = id_hashes(claims)
    return [replace(x, moved=_moved(x, np.isin(x.rows["id_hash"], hashes), claims)) if claims else x for x in shares]


def _moved(share: Share, is_claimed: np.ndarray, claims: dict[str, list[Claim]]) -> dict[int, ImageEntry]:
    moved, ids = {}, set()
    for index in np.flatnonzero(is_claimed).tolist():
        entry, earlier = share.entry(index), share.old_ids.get(index, [])
        later = [(x, at) for x, at in claims.get(entry.id, ()) if x is not share and _follows(entry, earlier, x, at)]
        if later:
            other, at = max(later, key=lambda claim: len(claim[0].old_ids[claim[1]]))
            new = other.entry(at)
            stamp = new.stamp if new.content == entry.content or new.stamp == NEVER_SEEN else 0
            source = entry.source if entry.source.imported else new.source  # only `link` gives it a photograph
            moved[index] = entry._replace(id=new.id, source=source, stamp=stamp)
            ids.add(entry.id)
    # It stays where it is if its own store has another picture under the new id.
    return {at: new for at, new in moved.items() if new.id in ids or share.content_of(new.id) in (None, new.content)}


def _follows(entry: ImageEntry, earlier: Sequence[str], other: Share, index: int) -> bool:
    """The other store may have another file under this id, or may be the one that is behind."""
    new, catalog = other.entry(index), other.snapshot.catalog
    if other.content_of(entry.id) == entry.content or (new.id in earlier and len(earlier) >= len(other.old_ids[index])):
        return False
    was_edited = catalog.size_of(entry.content) is not None and catalog.position_of_content(entry.content) is None
    return new.content == entry.content or was_edited
