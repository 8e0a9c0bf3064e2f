"""The ids under which another tool's loader will ask for a store's images."""

from collections.abc import Sequence

from featshard.pipelines.paths import PathLike
from featshard.store import FeatshardError, FeatureStore
from featshard.store.formats import TABLE_FORMATS
from featshard.store.names import NameFinder, file_name, stem, stem_number, without_extension
from featshard.store.snapshot import Failure

NEED_NUMBERS = ("bottom-up", "hdf5")
LONGEST_NAME = 200  # bytes: it may become a file's


def own_names(store: FeatureStore, ids: Sequence[str], format: str) -> dict[str, str]:
    """COCO numbers or stems, as the format's loaders expect; nothing if they do not tell the images apart."""
    # An imported id may be a stem already, with dots in it.
    stems = [stem(each) if store.image(each).path else without_extension(file_name(each)) for each in ids]
    numbers = [stem_number(each) for each in stems]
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
    store: FeatureStore,
    ids: Sequence[str],
    captions: PathLike,
    format: str,
    ignore_folders: bool,
    **columns: str | None,
) -> tuple[dict[str, str], list[Failure]]:
    """What the loaders that read this caption file ask for: its ids, or for LXMERT its file names' stems.
    A table keeps the store's ids."""
    from featshard.captioner.data import read_caption_file
    from featshard.captioner.data.matching import match_images

    file = read_caption_file(captions, **columns)
    if format in TABLE_FORMATS:
        wanted = {image: image for image in file.images}
    else:
        wanted = {stem(image): image for image in file.images} if format == "lxmert" else file.declared_ids()
    if format == "lxmert" and len(wanted) < len(file.images):
        raise FeatshardError(f"{file.path} has images with the same stem, which lxmert cannot tell apart.")
    matches = match_images(file, dict.fromkeys(ids), store, ignore_folders)
    stored = {each: image for image, spellings in matches.names.items() for each in spellings}
    lacking = [each for each in wanted.values() if each not in stored]
    if len(lacking) == len(wanted):
        raise FeatshardError(f"{file.path} names no image of {store.location}.{matches.advice}")
    names: dict[str, str] = {}
    for name, image in ((name, stored[each]) for name, each in wanted.items() if each in stored):
        if format in TABLE_FORMATS:
            name = image
        elif not (name.isascii() and name.isdecimal() if format in NEED_NUMBERS else _is_plain(name)):
            raise FeatshardError(f"{file.path}: {format} cannot use the id {name!r}.")
        if names.setdefault(image, name) != name:
            raise FeatshardError(f"{file.path} gives {image} more than one id.")
    finder = NameFinder(ids, store.location, ignore_folders=ignore_folders, old_ids=store.old_ids())
    reasons = {each: f"the store has no features for {each}.{finder.folder_advice([each])}" for each in lacking}
    return names, [Failure(each, str(file.path), reason) for each, reason in reasons.items()]


def _is_plain(name: str) -> bool:
    """Safe as a file's name and as a cell of a table."""
    fits = 0 < len(name.encode()) <= LONGEST_NAME and name == name.strip()
    return fits and name.isprintable() and name[0] not in ".=+-@" and not set(name) & set('/\\"')
