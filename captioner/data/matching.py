"""Pairs the images of a caption file with those of a store."""

import os
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from featshard.captioner.data.caption_file import CaptionFile
from featshard.store import FeatureStore
from featshard.store.names import NameFinder


class Matches(NamedTuple):
    names: dict[str, list[str]]  # for each image that has captions, what the file calls it
    missing: tuple[str, ...]
    advice: str  # if only their folders keep some of the missing names from an image


def match_images(file: CaptionFile, ids: Collection[str], store: FeatureStore | None, ignore_folders: bool) -> Matches:
    old_ids = None if store is None else store.old_ids()
    finder = NameFinder(ids, "the store", ignore_folders=ignore_folders, old_ids=old_ids)

    def meaning(name: str) -> str:
        """The name as it is, unless the folder of the caption file tells more."""
        if name in ids:
            return name
        full, found = file.full_name(name), finder.fitting(name)
        if len(found) != 1:
            return full if finder.fitting(full) else name
        if not os.path.isfile(full):
            return name
        place = store.image(found[0]).path if store is not None else None
        return full if file.means_another_file(name, str(place or found[0])) else name

    names_of = defaultdict(list)
    for name in file.images:
        names_of[meaning(name)].append(name)
    found = finder.match(names_of, file.path)
    matched = {meant for each in found.values() for meant in each}
    unmatched = [meant for meant in names_of if meant not in matched]
    return Matches(
        {image: [name for meant in each for name in names_of[meant]] for image, each in found.items()},
        tuple(name for meant in unmatched for name in names_of[meant]),
        finder.folder_advice(unmatched),
    )
