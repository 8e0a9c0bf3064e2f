"""Gives new and moved images their slots, and makes their entries for the index."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from featshard.store.layout.catalog import IMAGE, Catalog, ImageEntry, encode_ids, image_row, moved_row
from featshard.store.layout.manifest import Source


class Entries(NamedTuple):
    ids: bytes
    rows: bytes
    sources: tuple[Source, ...]  # the store's, and the new ones
    accept: Callable[[], None]  # for when they are in the store


class Enrolment:
    """It remembers what it has added, so that a long job reads the catalog once."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._slot_count = catalog, len(catalog.slots)
        self._changed: dict[str, int | None] = {}  # None for an id that has been given up

    def of(
        self,
        images: Sequence[ImageEntry],
        moves: Mapping[str, str],
        old_ids: Mapping[str, Sequence[str]],
        sources: Sequence[Source],
    ) -> Entries:
        known = set(sources)  # in a mirror, whose folders are hidden, two can be equal
        listed = (*sources, *dict.fromkeys(image.source for image in images if image.source not in known))
        numbers = {source: number for number, source in enumerate(listed)}
        changed: dict[str, int | None] = dict.fromkeys(moves)
        ids: list[str] = []
        rows: list[tuple[Any, ...]] = []
        for image in images:
            slot, earlier = self._slot(image.id, changed), old_ids.get(image.id, ())
            first = self._slot_count + len(ids)
            ids += earlier
            if slot is None:
                slot = changed[image.id] = self._slot_count + len(ids)
                ids.append(image.id)
            rows += (moved_row(old_id, at, slot) for at, old_id in enumerate(earlier, first))
            rows.append(image_row(image, slot, numbers[image.source]))
        for old_id, new_id in moves.items():
            old_slot, new_slot = self._slot(old_id, {}), self._slot(new_id, changed)
            if old_slot is None or new_slot is None:
                raise ValueError(f"{old_id} cannot move to {new_id}: both must be images")
            rows.append(moved_row(old_id, old_slot, new_slot))

        def accept() -> None:
            self._changed |= changed
            self._slot_count += len(ids)

        return Entries(encode_ids(ids), np.array(rows, IMAGE).tobytes(), listed, accept)

    def _slot(self, image_id: str, changed: Mapping[str, int | None]) -> int | None:
        for changes in (changed, self._changed):
            if image_id in changes:
                return changes[image_id]
        position = self._catalog.position(image_id)
        return None if position is None else self._catalog.slots.of_images[position]
