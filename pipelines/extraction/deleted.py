"""Finds the images whose files have gone from the folders that a job has read."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from featshard.pipelines.extraction.absence import Folders, is_gone
from featshard.pipelines.extraction.identity import may_be_a_card
from featshard.pipelines.extraction.scanning import id_under, printable, source_of
from featshard.store.layout.catalog import Catalog
from featshard.store.layout.manifest import Source
from featshard.store.layout.slots import MOVED
from featshard.store.presence import is_folder
from featshard.store.stamps import NEVER_SEEN


class Absent(NamedTuple):
    deleted: list[str]  # ids
    out_of_reach: list[str]  # their folder is missing, unreadable or without images, as that of an unmounted disk is
    lost_folders: list[str]  # the paths of those folders
    never_seen: list[str]  # they came by `copy`, and their files may be on another machine


def absent_images(
    catalog: Catalog, stored: Sequence[Source], paths: Sequence[Path], name: str | None, found: Mapping[str, Source]
) -> Absent:
    """`found` has the id and the source of every image under `paths`."""
    deleted: dict[str, None] = {}
    never_seen: dict[str, None] = {}
    out_of_reach: dict[str, Path] = {}
    folders, sources_found, covered = Folders(), set(found.values()), []
    for read in (source_of(path, name) for path in paths if is_folder(path)):
        for number, source in enumerate(stored):
            if not _is_covered(source, read, bool(name), stored, source in sources_found):
                continue
            covered.append(number)
            prefix = id_under(source, max(source.folder, read.folder, key=len)).removesuffix("/") + "/"
            for position in catalog.positions_under(prefix, source).tolist():
                if (image_id := catalog.id(position)) in found:
                    continue
                if not (path := source.path_of(image_id)) or os.path.lexists(path):
                    continue
                if (image := catalog.entry(position)).stamp == NEVER_SEEN:
                    never_seen[image_id] = None
                elif (lost := folders.lost_around(image, path)) or not is_gone(path):
                    out_of_reach[image_id] = lost.path if lost else path.parent
                else:
                    deleted[image_id] = None
    for source in _renamed_to(covered, catalog, stored):
        if not folders.is_there(folder := Path(source.folder)):
            ids = map(catalog.id, catalog.positions_under(f"{source.name}/", source).tolist())
            out_of_reach |= {each: folder for each in ids if each not in found}
    lost_folders = sorted({printable(str(each)) for each in set(out_of_reach.values())})
    return Absent(list(deleted), list(out_of_reach), lost_folders, list(never_seen))


def _is_covered(source: Source, read: Source, has_chosen_name: bool, stored: Sequence[Source], is_found: bool) -> bool:
    """What a folder held under another name, as a camera's held an earlier card, has not been deleted."""
    ours, theirs = os.path.join(read.folder, ""), os.path.join(source.folder, "")
    if source.imported or not source.folder or not (ours.startswith(theirs) or theirs.startswith(ours)):
        return False
    at_its_folder = [each for each in stored if each.folder == source.folder]
    is_still_there = is_found and not has_chosen_name and len(at_its_folder) == 1
    return source.name == read.name or is_still_there or not may_be_a_card(source, at_its_folder, has_chosen_name)


def _renamed_to(numbers: Sequence[int], catalog: Catalog, stored: Sequence[Source]) -> Iterator[Source]:
    """Other sources, most of whose images have moved to these. No job will read their folders again."""
    if not numbers or len(catalog.history) == len(catalog):
        return
    then, now = catalog.history["source"], catalog.rows["source"]
    is_here = np.isin(now, numbers)[catalog.slots.position_array[catalog.history["slot"]]]
    moved = np.bincount(then[is_here & (then != MOVED)], minlength=len(stored))
    left = np.bincount(now, minlength=len(stored))
    for number in np.flatnonzero((left > 0) & (moved >= left)).tolist():
        if number not in numbers and not stored[number].imported:
            yield stored[number]
