"""The export job: a store's regions or grid in another tool's format."""

import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np

from featshard.pipelines.exchange.export_names import declared_names, own_names
from featshard.pipelines.paths import PathLike, user_path, work_folder_beside
from featshard.pipelines.reporting import Reporter
from featshard.store import FeatshardError, FeatureStore, NotFoundError
from featshard.store.files import sync, write_atomically
from featshard.store.formats import Format
from featshard.store.formats.codecs import codec
from featshard.store.formats.rows import NO_LABEL, UNKNOWN_SIZE, Features
from featshard.store.layout.versions import UNLABELLED
from featshard.store.snapshot import Failure

NEED_BOXES = ("bottom-up", "lxmert")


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
        names, failures = own_names(features, ids, format), list[Failure]()
    else:
        names, failures = declared_names(ids, captions, format, features.location)
    id_list = None if names else target.with_name(f"{target.name}.ids.jsonl")
    names = names or {image: str(features.snapshot.catalog.position(image)) for image in ids}

    def images() -> Iterator[tuple[str, Features]]:
        for done, (image, name) in enumerate(names.items(), 1):
            yield name, _read(features, image, group)
            progress("Exporting", done, len(names))

    with _draft_of(target, is_folder=format == "npz") as draft:
        write(draft, images())
        if id_list:  # first, so that the output is never without it
            lines = ({"id": int(name), "image": image} for image, name in names.items())
            write_atomically(id_list, msgspec.json.Encoder().encode_lines(lines))
    left_out, seconds = len(features) - len(names), time.monotonic() - started
    return ExportReport(len(names), left_out, len(failures), failures, str(id_list) if id_list else None, seconds)


def _read(store: FeatureStore, image: str, group: str) -> Features:
    info, arrays = store.image(image), store.get(image, group)
    for field, names in store.version(group).names.items():
        if names[-1] == UNLABELLED:
            arrays[field] = np.where(arrays[field] == len(names) - 1, NO_LABEL, arrays[field])
    groups = {group: arrays}
    if group == "grid":
        with suppress(NotFoundError):
            groups["global"] = store.get(image, "global")
    return Features((info.width, info.height), groups)


def _check_boxes(store: FeatureStore, ids: Sequence[str], format: str) -> None:
    sizes = ((info.width, info.height) for info in map(store.image, ids))
    if not store.version("regions").has_field("boxes") or UNKNOWN_SIZE in sizes:
        raise FeatshardError(
            f"{format} needs boxes and image sizes, and {store.location} was imported without them. Use npz or hdf5."
        )


@contextmanager
def _draft_of(target: Path, *, is_folder: bool) -> Iterator[Path]:
    with work_folder_beside(target) as work:
        if is_new := not target.exists() or (is_folder and target.is_dir() and not any(target.iterdir())):
            shutil.rmtree(work / "draft", ignore_errors=True)  # of an export that was killed
            (work / "draft").mkdir()
            try:
                yield (draft := work / "draft" / target.name)
                for path in (*draft.rglob("*"), draft):
                    sync(path)
                draft.replace(target)
            finally:
                shutil.rmtree(work / "draft")
    if not is_new:
        raise FeatshardError(f"{target} exists. Remove it, or give another name.")
