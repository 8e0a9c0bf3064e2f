"""The store as it stands now."""

import threading
from collections.abc import Callable

from featshard.store import FeatureStore
from featshard.store.backends.opening import Location, open_storage
from featshard.store.snapshot import Snapshot, on_latest


class LiveStore:
    def __init__(self, location: Location) -> None:
        self._storage, self._reopening = open_storage(location), threading.Lock()
        self._stamp, self._files = self._storage.stamp(), on_latest(Snapshot(self._storage), Snapshot.loaded)
        self.location = self._storage.location

    def files(self) -> Snapshot:
        """It never changes under its user, so one answer comes from one state."""
        if self._storage.stamp() != self._stamp:
            with self._reopening:
                if (stamp := self._storage.stamp()) != self._stamp:
                    self._files, self._stamp = on_latest(Snapshot(self._storage), Snapshot.loaded), stamp
        return self._files

    def now(self) -> FeatureStore:
        return FeatureStore(self.files())

    def read[T](self, work: Callable[[FeatureStore], T]) -> T:
        """Run `work`, and again if vacuum removed a file from under it."""
        return on_latest(self.files(), lambda files: work(FeatureStore(files)))
