"""The store as it stands now."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar, cast

from featshard.store import FeatureStore
from featshard.store.layout.manifest import MANIFEST, copies
from featshard.store.snapshot import Snapshot, on_latest

T = TypeVar("T")


class LiveStore:
    def __init__(self, root: Path) -> None:
        self.root, self._reopening = root, threading.Lock()
        self._stamp, self._store = self._manifest_stamp(), FeatureStore.open(root)

    def now(self) -> FeatureStore:
        """It never changes under its user, so one answer comes from one state."""
        if self._manifest_stamp() != self._stamp:
            with self._reopening:
                if (stamp := self._manifest_stamp()) != self._stamp:
                    self._store, self._stamp = FeatureStore.open(self.root), stamp
        return self._store

    def read(self, work: Callable[[FeatureStore], T]) -> T:
        """Run `work`, and again if vacuum removed a file from under it."""
        return on_latest(files_of(self.now()), lambda files: work(FeatureStore(files)))

    def _manifest_stamp(self) -> tuple[int, int, int] | None:
        for path in copies(self.root, MANIFEST):
            try:
                status = path.stat()
            except FileNotFoundError:
                continue
            return status.st_ino, status.st_ctime_ns, status.st_size
        return None


def files_of(store: FeatureStore) -> Snapshot:
    """A served store is always a folder."""
    return cast(Snapshot, store.snapshot)
