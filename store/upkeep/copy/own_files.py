"""Tells a source's files on this machine from those that another machine has under the same paths."""

import os
from collections.abc import Callable
from functools import cache

from featshard.store.layout.catalog import Catalog, ImageEntry
from featshard.store.layout.manifest import Source
from featshard.store.stamps import NEVER_SEEN, file_stamp

FILES_TRIED = 200  # of each folder


def file_test(catalog: Catalog, *, is_backup: bool) -> Callable[[ImageEntry], bool]:
    """Whether an image's file is known to have been here. A folder is the one that the store read if any of its files
    is unchanged. A backup may also take the word of its one source for files that have gone from there since."""

    @cache
    def is_here(source: Source) -> bool:
        positions = catalog.positions_under(f"{source.name}/", source)
        positions = positions[catalog.rows["stamp"][positions] != NEVER_SEEN]
        return any(_is_unchanged(catalog.entry(at)) for at in positions[:: len(positions) // FILES_TRIED + 1].tolist())

    def was_here(entry: ImageEntry) -> bool:
        return is_here(entry.source) and (is_backup or has_file(entry))

    return was_here


def has_file(entry: ImageEntry) -> bool:
    return (path := entry.source.path_of(entry.id)) is not None and os.path.exists(path)


def _is_unchanged(entry: ImageEntry) -> bool:
    if not (entry.stamp and (path := entry.source.path_of(entry.id))):
        return False
    return file_stamp(os.path.join(os.path.realpath(path.parent), path.name)) == entry.stamp
