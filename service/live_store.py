"""The store as it stands now."""

import threading
from pathlib import Path
from typing import cast

from featshard.store import FeatureStore
from featshard.store.manifest import MANIFEST, copies
from featshard.store.snapshot import Snapshot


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
