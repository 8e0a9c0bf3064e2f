"""Keeps a mistaken command from leaving anything behind."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from featshard.extract.images import is_image_file
from featshard.store.backends.folder import LOCK
from featshard.store.errors import FeatshardError
from featshard.store.layout.manifest import MANIFEST, copies, is_store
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
def removed_if_left_empty(root: Path) -> Iterator[None]:
    """Only a store that the block made."""
    had_store, had_folder = is_store(root), root.exists()
    try:
        yield
    finally:
        if not had_store and is_store(root):
            with suppress(FeatshardError, OSError):  # another job has it now, or has put a file there
                if _remove_if_empty(root) and not had_folder:
                    root.rmdir()


def _remove_if_empty(root: Path) -> bool:
    if Snapshot(root).manifest.ids:
        return False
    with open_writer(root, patience=0) as writer:
        # The next run must know of an image that kills whoever decodes it.
        if writer.manifest.ids or any(each.killed_worker for each in writer.at_opening.failures()):
            return False
        writer.replace_failures([])
        for name in (*copies(MANIFEST), LOCK):
            writer.changes.delete(name)
    return True
