"""Tells a file that has gone from one whose disk may only be unmounted."""

import os
from functools import cache
from pathlib import Path
from typing import NamedTuple

from featshard.extract.images import is_image_file
from featshard.pipelines.extraction.scanning import scan
from featshard.store.layout.catalog import ImageEntry
from featshard.store.layout.manifest import Source

MOST_MARKERS = 100  # a folder with more files than this is no bare mount point, whatever they are


class LostFolder(NamedTuple):
    path: Path
    source: Source
    prefix: str  # of the ids in it


class Folders:
    """It looks at each folder once, so it is for one job."""

    def __init__(self) -> None:
        self.is_there = cache(_is_there)

    def lost_around(self, image: ImageEntry, path: Path) -> LostFolder | None:
        """The topmost folder of its source that is missing, unreadable or without images, if its own is."""
        lost, prefix = None, image.id
        for folder in path.parents:
            prefix = prefix.rpartition("/")[0]
            if len(prefix) < len(image.source.name) or self.is_there(folder):
                break
            lost = LostFolder(folder, image.source, f"{prefix}/")
        return lost


def is_gone(path: Path) -> bool:
    """Not if it only cannot be looked at."""
    try:
        path.lstat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def _is_there(folder: Path) -> bool:
    """A bare mount point need not be empty: it may have a note such as NOT_MOUNTED, or the disk's empty folders."""
    files = (file for file in scan([folder], None) if not file.error) if os.path.isdir(folder) else ()
    return any(count > MOST_MARKERS or is_image_file(file.path) for count, file in enumerate(files, 1))
