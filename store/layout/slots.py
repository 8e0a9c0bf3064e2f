"""Which image each entry of the list of ids belongs to.

A slot is a place in that list, and is never given out again. An image that moves takes a new slot, and its old one
points there. So all that an image has been called, and all that it has held, can be found when it is removed.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

MOVED = 2**32 - 1  # as a row's source: the slot is an old id, and the row's stamp is the slot that the image went to


class Slots:
    """`history` is every row of the log of images. A position is an image's place among those that are there now."""

    def __init__(self, history: NDArray[Any], count: int) -> None:
        self._count = count
        self.last_rows: NDArray[np.intp] | slice = slice(None)  # of each slot that has any
        self.image_rows: NDArray[np.intp] | slice = slice(None)  # by position
        self.of_images: Sequence[int] = range(count)  # by position
        self.of_last_rows: Sequence[int] = range(count)
        self.positions: Sequence[int] = range(count)  # by slot; -1 if its image was removed
        slots, sources = history["slot"], history["source"]
        if len(slots) == count and (slots == np.arange(count, dtype=slots.dtype)).all() and MOVED not in sources:
            return
        latest = np.full(count, -1, np.intp)
        np.maximum.at(latest, slots, np.arange(len(slots)))
        used = np.flatnonzero(latest >= 0)
        self.last_rows, images, owners = latest[used], used, np.arange(count)
        if len(moved := used[(sources == MOVED)[self.last_rows]]):
            owners[moved] = history["stamp"][latest[moved]]
            for _ in range(count.bit_length()):  # each round halves every chain of moves
                owners[moved] = owners[owners[moved]]
            first = np.full(count, count)
            np.minimum.at(first, owners[used], used)
            images = owners[used[first[owners[used]] == used]]  # an image keeps its place when it moves
        places = np.full(count, -1, np.int32)
        places[images] = np.arange(len(images))
        self.image_rows, self.positions = latest[images], places[owners].data
        self.of_images, self.of_last_rows = images.astype(np.uint32).data, used.astype(np.uint32).data

    def __len__(self) -> int:
        return self._count

    def is_current(self, slot: int) -> bool:
        return self.of_images[self.positions[slot]] == slot

    @cached_property
    def position_array(self) -> NDArray[np.integer[Any]]:
        return np.arange(self._count) if isinstance(self.positions, range) else np.asarray(self.positions)
