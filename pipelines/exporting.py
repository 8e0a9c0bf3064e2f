"""The export job: a store's regions or grid in another tool's format."""

import re
import shutil
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np

from featshard.pipelines.paths import PathLike, user_path, work_folder_beside
from featshard.pipelines.reporting import Reporter
from featshard.store import FeatshardError, FeatureStore
from featshard.store.files import sync, write_atomically
from featshard.store.formats import Format
from featshard.store.formats.codecs import codec
from featshard.store.formats.rows import NO_LABEL, UNKNOWN_SIZE, Features
from featshard.store.image_names import coco_number, file_name, stem
from featshard.store.snapshot import Failure
from featshard.store.versions import UNLABELLED

NEED_NUMBERS = ("bottom-up", "hdf5")
NEED_BOXES = ("bottom-up", "lxmert")
_SUFFIX = re.compile(r"\.(jpe?g|png)$", re.IGNORECASE)
LONGEST_NAME = 200  # bytes: it may become a file's


@dataclass(frozen=True)
class ExportReport:
    exported: int
    left_out: int  # they lack the group, or are not in the caption file
    failed: int
    failures: list[Failure]  # the caption file's images that the store lacks
    id_list: str | None  # where the images had to be numbered: the file that says which is which
    seconds: float


def export_features(
    store: PathLike | FeatureStore,
    output: PathLike,
    *,
    format: Format,
    group: Literal["regions", "grid"] = "regions",
    captions: PathLike | None = None,
    reporter: Reporter | None = None,
) -> ExportReport:
    """Write `output`, whole or not at all. The arguments are the options of `featshard export`."""
    started, write, target = time.monotonic(), codec(format).write, user_path(output).absolute()
    features, progress = FeatureStore.of(store), (reporter or Reporter()).progress
    if group != "regions" and (group, format) != ("grid", "npz"):
        raise FeatshardError("Every format takes regions, and only npz takes the grid.")
    ids = list(features.ids(group))
    if format in NEED_BOXES:
        _check_boxes(features, ids, format)
    if captions is None:
        names, failures = _own_names(features, ids, format), list[Failure]()
    else:
        names, failures = _declared_names(ids, captions, format, features.location)
    id_list = None if names else target.with_name(f"{target.name}.ids.jsonl")
    names = names or {image: str(features.snapshot.catalog.position(image)) for image in ids}
    for path in filter(None, (target, id_list)):
        if path.exists() and not (format == "npz" and path.is_dir() and not any(path.iterdir())):
            raise FeatshardError(f"{path} exists. Remove it, or give another name.")

    def images() -> Iterator[tuple[str, Features]]:
        for done, (image, name) in enumerate(names.items(), 1):
            yield name, _read(features, image, group)
            progress("Exporting", done, len(names))

    with _draft_of(target) as draft:
        write(draft, images())
    if id_list:
        lines = ({"id": int(name), "image": image} for image, name in names.items())
        write_atomically(id_list, msgspec.json.Encoder().encode_lines(lines))
    left_out, seconds = len(features) - len(names), time.monotonic() - started
    return ExportReport(len(names), left_out, len(failures), failures, str(id_list) if id_list else None, seconds)


def _read(store: FeatureStore, image: str, group: str) -> Features:
    info, arrays = store.image(image), store.get(image, group)
    for field, names in store.version(group).names.items():
        if names[-1] == UNLABELLED:
            arrays[field] = np.where(arrays[field] == len(names) - 1, NO_LABEL, arrays[field])
    return Features((info.width, info.height), {group: arrays})


def _check_boxes(store: FeatureStore, ids: Sequence[str], format: str) -> None:
    sizes = ((info.width, info.height) for info in map(store.image, ids))
    if not store.version("regions").has_field("boxes") or UNKNOWN_SIZE in sizes:
        raise FeatshardError(
            f"{format} needs boxes and image sizes, and {store.location} was imported without them. Use npz or hdf5."
        )


def _own_names(store: FeatureStore, ids: Sequence[str], format: str) -> dict[str, str]:
    """COCO numbers or stems, as the format's loaders expect; nothing if they do not tell the images apart."""
    # An imported id is a stem already, and may hold dots.
    stems = [stem(each) if store.image(each).path or _SUFFIX.search(each) else file_name(each) for each in ids]
    numbers = [coco_number(each) for each in stems]
    if format != "lxmert" and None not in numbers:
        stems = list(map(str, numbers))
    elif format in NEED_NUMBERS:
        return {}
    are_distinct = len({each.casefold() for each in stems}) == len(stems)
    return dict(zip(ids, stems, strict=True)) if are_distinct and all(map(_is_plain, stems)) else {}


def _declared_names(
    ids: Sequence[str], captions: PathLike, format: str, store: str
) -> tuple[dict[str, str], list[Failure]]:
    """What the loaders that read this caption file ask for: its ids, or for LXMERT its file names' stems."""
    from featshard.captioner.data import read_caption_file
    from featshard.captioner.data.image_finder import ImageFinder

    file, finder = read_caption_file(captions), ImageFinder(ids, store)
    wanted = {stem(image): image for image in file.images} if format == "lxmert" else file.declared_ids()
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


@contextmanager
def _draft_of(target: Path) -> Iterator[Path]:
    with work_folder_beside(target) as work:
        shutil.rmtree(work / "draft", ignore_errors=True)  # of an export that was killed
        (work / "draft").mkdir()
        try:
            yield (draft := work / "draft" / target.name)
            sync(draft)
            draft.replace(target)
        finally:
            shutil.rmtree(work / "draft")
