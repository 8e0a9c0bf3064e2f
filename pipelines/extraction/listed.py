"""Narrows a job to the files that --from-list names."""

import os
from collections.abc import Sequence

from featshard.pipelines.extraction.scanning import FoundFile, printable
from featshard.pipelines.paths import PathLike
from featshard.store.errors import FeatshardError
from featshard.store.name_lists import read_name_list
from featshard.store.names import NameFinder
from featshard.store.snapshot import Failure
from featshard.store.wording import examples


def only_listed(
    files: Sequence[FoundFile], listing: PathLike, ignore_folders: bool
) -> tuple[list[FoundFile], list[Failure]]:
    """A line is a file's path, or a name of the image as in any other command. The failures are those that fit none."""
    names, ids = read_name_list(listing), {printable(file.path): file.id for file in files}
    finder = NameFinder(ids.values(), "the sources", ignore_folders=ignore_folders)

    def path_of(name: str) -> str:
        folder, last = os.path.split(name)
        return os.path.join(os.path.realpath(folder), last) if folder else ""

    chosen = {name: ids.get(name) or ids.get(path_of(name)) or finder.find(name, listing) for name in names}
    unknown = [name for name, image_id in chosen.items() if image_id is None]
    if len(unknown) == len(names):
        raise FeatshardError(
            f"{listing} names no file of the sources. It has {examples(unknown)}, and they have "
            f"{examples(list(ids.values()))}.{finder.folder_advice(unknown)}"
        )
    wanted = set(chosen.values())
    failures = [Failure(name, name, f"{listing} lists it, but it is not under the sources") for name in unknown]
    return [file._replace(named=True) for file in files if file.id in wanted], failures
