"""Enters the copied images in the target's index. Their records are there by then."""

from collections.abc import Callable, Iterator
from itertools import batched

import numpy as np

from featshard.store.layout.catalog import Catalog, ImageEntry
from featshard.store.layout.manifest import Source
from featshard.store.upkeep.copy.own_files import has_file
from featshard.store.upkeep.copy.shares import Share
from featshard.store.writer import StoreWriter

IMAGES_AT_ONCE = 50_000


def enter_moves(own: Share, writer: StoreWriter) -> None:
    """All at once, since two files may have swapped their names."""
    catalog = own.snapshot.catalog
    moves = {catalog.id(int(own.positions[index])): entry.id for index, entry in own.moved.items()}
    entries = [each for each in own.moved.values() if each.id in moves or catalog.position(each.id) is None]
    writer.publish(images=entries, moves=moves)


def enter_images(share: Share, writer: StoreWriter, on_progress: Callable[[int, int], None]) -> tuple[int, int]:
    """How many ids are new, and how many have another picture now."""
    catalog, new, replaced = writer.snapshot().catalog, 0, 0
    for indexes in batched(_unsettled(share, catalog, writer.manifest.sources), IMAGES_AT_ONCE):
        entries, old_ids, overwritten = [], {}, []
        for index, position in indexes:
            entry, stored = share.entry(index), None if position < 0 else catalog.entry(position)
            if stored and stored.content == entry.content:
                entry = _joined(stored, entry)
            elif stored and not share.snapshot.catalog.size_of(stored.content):  # so it is no edit of that picture
                overwritten.append(position)
            # An id that the target knows goes on meaning what it meant there.
            unknown = (each for each in share.old_ids.get(index, ()) if not catalog.slots_with(each))
            if earlier := [each for each in unknown if share.brings(each, index)]:
                old_ids[entry.id] = earlier
            if earlier or entry != stored:
                entries.append(entry)
            new += stored is None
            replaced += stored is not None and stored.content != entry.content
        writer.forget_old_ids(overwritten)
        writer.publish(images=entries, old_ids=old_ids, are_copies=True)
        on_progress(indexes[-1][0] + 1, len(share.positions))
    return new, replaced


def _unsettled(share: Share, catalog: Catalog, sources: tuple[Source, ...]) -> Iterator[tuple[int, int]]:
    """The images that the target may not have just so, each with its position there, or -1."""
    ours, positions, is_settled = share.rows, np.full(len(share.rows), -1), np.zeros(len(share.rows), bool)
    if len(catalog):
        order = catalog.rows["id_hash"].argsort()
        nearest = order.take(catalog.rows["id_hash"][order].searchsorted(ours["id_hash"]), mode="clip")
        theirs, numbers = catalog.rows.take(nearest), {source: number for number, source in enumerate(sources)}
        in_target = np.array([numbers.get(share.sources[each], -1) for each in share.snapshot.manifest.sources], int)
        positions = np.where(theirs["id_hash"] == ours["id_hash"], nearest, -1)
        is_settled = (positions >= 0) & (theirs["source"] == in_target[ours["source"]])
        for field in ("content", "boxes_digest"):
            is_settled &= theirs[field] == ours[field]
        is_settled[list(share.old_ids)] = False
    return ((index, int(positions[index])) for index in map(int, np.flatnonzero(~is_settled)))


def _joined(stored: ImageEntry, entry: ImageEntry) -> ImageEntry:
    """The target keeps its own path for a photograph, unless only the source's leads to a file."""
    better = entry if stored.source != entry.source and not has_file(stored) and has_file(entry) else stored
    return better._replace(boxes_digest=entry.boxes_digest or stored.boxes_digest)
