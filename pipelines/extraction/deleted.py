"""Finds the images whose files have gone from the folders that a job has read."""

import os
from collections.abc import Collection, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from featshard.pipelines.extraction.identity import may_be_a_card
from featshard.pipelines.extraction.moves import is_gone
from featshard.pipelines.extraction.scanning import SYSTEM_FOLDERS, printable, source_of
from featshard.store.layout.catalog import Catalog
from featshard.store.layout.manifest import Source


class Absent(NamedTuple):
    deleted: list[str]  # ids
    out_of_reach: list[str]  # their folder is missing, empty or unreadable, as that of an unmounted disk is


def absent_images(
    catalog: Catalog, stored: Sequence[Source], paths: Sequence[Path], name: str | None, found: Collection[str]
) -> Absent:
    absent, has_files, seen = Absent([], []), cache(_has_files), set[str]()
    for read in (source_of(path, name) for path in paths if path.is_dir()):
        inside = os.path.join(read.folder, "")
        numbers = [at for at, source in enumerate(stored) if _is_covered(source, read, bool(name), stored)]
        for position in np.flatnonzero(np.isin(catalog.rows["source"], numbers)).tolist() if numbers else ():
            if (image_id := catalog.id(position)) in found or image_id in seen:
                continue
            path = catalog.entry(position).source.path_of(image_id)
            if path and printable(str(path)).startswith(inside) and not os.path.lexists(path):
                seen.add(image_id)
                (absent.deleted if has_files(path.parent) and is_gone(path) else absent.out_of_reach).append(image_id)
    return absent


def _is_covered(source: Source, read: Source, has_chosen_name: bool, stored: Sequence[Source]) -> bool:
    """What a folder held under another name, as a camera's held an earlier card, has not been deleted."""
    ours, theirs = os.path.join(read.folder, ""), os.path.join(source.folder, "")
    if source.imported or not source.folder or not (ours.startswith(theirs) or theirs.startswith(ours)):
        return False
    at_its_folder = [each for each in stored if each.folder == source.folder]
    return source.name == read.name or not may_be_a_card(source, at_its_folder, has_chosen_name)


def _has_files(folder: Path) -> bool:
    try:
        return any(not name.startswith(".") and name not in SYSTEM_FOLDERS for name in os.listdir(folder))
    except OSError:
        return False
