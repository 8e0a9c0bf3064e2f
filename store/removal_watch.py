"""A reader keeps to its snapshot, except that it must not go on answering for images that have been removed."""

import time
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from featshard.store.errors import FeatshardError
from featshard.store.snapshot import Snapshot, on_latest

_PAUSE_FOR_EACH_SECOND = 20  # of a look across a network, so that a slow or absent service costs a job little


class RemovalWatch:
    def __init__(self, opened: Snapshot) -> None:
        self._storage, self._removals = opened.storage, opened.manifest.removals
        self._stamp: object = None
        self._looked_at, self._pause = time.time(), opened.storage.seconds_between_looks
        self._erased_slots: NDArray[np.intp] | None = None
        self._found: tuple[object, NDArray[np.bool_]] | None = None

    def removed_from(self, opened: Snapshot) -> NDArray[np.bool_] | None:
        """For each of its images, whether it has been removed since. None if no image has."""
        if abs((now := time.time()) - self._looked_at) >= self._pause:
            with suppress(FeatshardError, OSError):  # a cache can do without the store; other reads will say so
                self._look()
            if self._pause:
                self._looked_at = time.time()
                self._pause = max(self._storage.seconds_between_looks, _PAUSE_FOR_EACH_SECOND * (self._looked_at - now))
        if (erased := self._erased_slots) is None or opened.manifest.removals >= self._removals:
            return None
        key, found = (opened.manifest.state, len(erased)), self._found
        if not found or found[0] != key:
            found = self._found = key, np.isin(opened.catalog.slots.of_images, erased)
        return found[1]

    def _look(self) -> None:
        if (stamp := self._storage.stamp()) != self._stamp:
            if (latest := Snapshot(self._storage)).manifest.removals > self._removals:
                latest = on_latest(latest, Snapshot.loaded)
                self._erased_slots = np.flatnonzero(latest.catalog.slots.position_array < 0)
                self._removals = latest.manifest.removals
            self._stamp = stamp
