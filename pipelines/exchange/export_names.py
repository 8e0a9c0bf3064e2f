"""The ids under which another tool's loader will ask for a store's images."""

import re
from collections import Counter
from collections.abc import Sequence

from featshard.pipelines.paths import PathLike
from featshard.store import FeatshardError, FeatureStore
from featshard.store.names import coco_number, file_name, stem
from featshard.store.snapshot import Failure

NEED_NUMBERS = ("bottom-up", "hdf5")
_SUFFIX = re.compile(r"\.(jpe?g|png)$", re.IGNORECASE)
LONGEST_NAME = 200  # bytes: it may become a file's


def own_names(store: FeatureStore, ids: Sequence[str], format: str) -> dict[str, str]:
    """COCO numbers or stems, as the format's loaders expect; nothing if they do not tell the images apart."""
    # An imported id is a stem already, and may hold dots.
    stems = [stem(each) if store.image(each).path or _SUFFIX.search(each) else file_name(each) for each in ids]
    numbers = [coco_number(each) for each in stems]
    if format != "lxmert" and None not in numbers:
        stems = list(map(str, numbers))
    elif format != "lxmert" and numbers.count(None) < len(numbers) / 2:
        raise FeatshardError(
            f"Most images of {store.location} have numbers as names, which loaders ask for, but "
            f"{ids[numbers.index(None)]} has none. Choose the images and their ids with --captions."
        )
    elif format in NEED_NUMBERS:
        return {}
    are_distinct = len({each.casefold() for each in stems}) == len(stems)
    return dict(zip(ids, stems, strict=True)) if are_distinct and all(map(_is_plain, stems)) else {}


def declared_names(
    ids: Sequence[str], captions: PathLike, format: str, store: str
) -> tuple[dict[str, str], list[Failure]]:
    """What the loaders that read this caption file ask for: its ids, or for LXMERT its file names' stems."""
    from featshard.captioner.data import read_caption_file
    from featshard.captioner.data.image_finder import ImageFinder

    file, finder = read_caption_file(captions), ImageFinder(ids, store)
    wanted = {stem(image): image for image in file.images} if format == "lxmert" else file.declared_ids()
    if format == "lxmert" and len(wanted) < len(file.images):
        raise FeatshardError(f"{file.path} has images with the same stem, which lxmert cannot tell apart.")
    found = {name: image for name, each in wanted.items() if (image := finder.find(each, file.path))}
    if not found:
        raise FeatshardError(f"{file.path} names no image of {store}.")
    for name in found:
        if not (name.isascii() and name.isdecimal() if format in NEED_NUMBERS else _is_plain(name)):
            raise FeatshardError(f"{file.path}: {format} cannot use the id {name!r}.")
    if (twice := Counter(found.values()).most_common(1)[0])[1] > 1:
        raise FeatshardError(f"{file.path} gives {twice[0]} more than one id.")
    lacking = (image for name, image in wanted.items() if name not in found)
    failures = [Failure(image, str(file.path), f"the store has no features for {image}") for image in lacking]
    return {image: name for name, image in found.items()}, failures


def _is_plain(name: str) -> bool:
    """Safe as a file's name and as a cell of a table."""
    fits = 0 < len(name.encode()) <= LONGEST_NAME and name == name.strip()
    return fits and name.isprintable() and name[0] not in ".=+-@" and not set(name) & set('/\\"')
