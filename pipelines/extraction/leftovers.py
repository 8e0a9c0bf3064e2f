"""Keeps a mistaken command from leaving anything behind."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from featshard.extract.images import is_image_file
from featshard.store.backends.folder import LOCK
from featshard.store.backends.opening import Location, open_storage
from featshard.store.errors import FeatshardError
from featshard.store.layout.manifest import MANIFEST, copies
from featshard.store.presence import exists
from featshard.store.snapshot import Failure, Snapshot
from featshard.store.writer import open_writer


def is_obsolete(failure: Failure, snapshot: Snapshot) -> bool:
    """Whether no later run could put it right: the file is gone, or never was an image."""
    path = failure.path
    is_of_a_file = failure.id.endswith(f"/{os.path.basename(path)}")  # and not of an import's row
    if not is_of_a_file or "\\x" in path or snapshot.catalog.position(failure.id) is not None:
        return False  # a name with escapes cannot be looked up
    return not os.path.lexists(path) or (
        os.access(path, os.R_OK) and not os.path.isdir(path) and not is_image_file(path)
    )


@contextmanager
def removed_if_left_empty(store: Location) -> Iterator[None]:
    """For a block that makes a new store."""
    folder = open_storage(store).path("")
    new_folder = folder if folder and not exists(folder) else None
    try:
        yield
    finally:
        with suppress(FeatshardError, OSError):  # it was not made, or another job has it now
            if _remove_if_empty(store) and new_folder:
                new_folder.rmdir()


def _remove_if_empty(store: Location) -> bool:
    if Snapshot(store).manifest.ids:
        return False
    with open_writer(store, patience=0) as writer:
        # The next run must know of an image that kills whoever decodes it.
        if writer.manifest.ids or any(each.killed_worker for each in writer.at_opening.failures()):
            return False
        writer.replace_failures([])
        for name in (*copies(MANIFEST), LOCK):
            writer.changes.delete(name)
    return True
