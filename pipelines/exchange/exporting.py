"""The export job: one group of a store as a table, or in another tool's format."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from featshard.pipelines.exchange.export_names import declared_names, own_names
from featshard.pipelines.paths import PathLike
from featshard.pipelines.reporting import Reporter
from featshard.pipelines.viewing.photo_files import changed_photographs
from featshard.store import FeatshardError, FeatureStore, NotFoundError
from featshard.store.errors import check_choice
from featshard.store.formats import EXPORT_FORMATS, TABLE_FORMATS, ExportFormat, npy, npz
from featshard.store.formats.codecs import writer_of
from featshard.store.formats.rows import NO_LABEL, UNKNOWN_SIZE, Features
from featshard.store.formats.tables import Table
from featshard.store.layout.versions import UNLABELLED, Version, group_name
from featshard.store.outputs import Output
from featshard.store.snapshot import Failure

NEED_BOXES = ("bottom-up", "lxmert")
ID_LIST, LABEL_LIST = ".ids.jsonl", ".names.json"
SUFFIXES = {".parquet": "parquet", ".npy": "npy", ".npz": "npz", ".h5": "hdf5", ".hdf5": "hdf5", ".tsv": "bottom-up"}


@dataclass(frozen=True)
class ExportReport:
    exported: int
    left_out: int  # they lack the group, or are not in the caption file
    failed: int
    failures: list[Failure]  # images whose photographs have changed, and the caption file's that the store lacks
    id_list: str | None  # where the images had to be numbered: the file that says which is which
    seconds: float


def export_features(
    store: PathLike | FeatureStore,
    output: PathLike,
    *,
    format: ExportFormat,
    group: str = "regions",
    captions: PathLike | None = None,
    feature_set: str | None = None,
    image_column: str | None = None,
    caption_column: str | None = None,
    ignore_folders: bool = False,
    allow_changed: bool = False,
    overwrite: bool = False,
    reporter: Reporter | None = None,
) -> ExportReport:
    """Write `output`, whole or not at all. The arguments are the options of `featshard export`."""
    started, progress = time.monotonic(), partial((reporter or Reporter()).progress, "Exporting")
    check_choice("format", format, EXPORT_FORMATS)
    _check_suffix(output, format)
    features, is_table = FeatureStore.of(store), format in TABLE_FORMATS
    version = _version(features, group, feature_set)
    if not is_table and version.kind != "regions" and (version.kind, format) != ("grid", "npz"):
        raise FeatshardError(
            f"{format} cannot hold {version.group}. Every format takes regions, npz also takes the grid, and "
            "parquet and npy take any group."
        )
    folders = npz.folder_names(version.kind) if format == "npz" else ()
    target = (checked_target := partial(Output, output, overwrite=overwrite, folder_of=folders))()
    ids = list(features.ids(version.id))
    if format in NEED_BOXES:
        _check_boxes(features, version, ids, format)
    if captions is None:
        names = dict(zip(ids, ids, strict=True)) if is_table else own_names(features, ids, format)
        failures = list[Failure]()
    else:
        columns = {"image_column": image_column, "caption_column": caption_column}
        names, failures = declared_names(features, ids, captions, format, ignore_folders, **columns)
    list_path, labels_path = (Path(f"{target.path}{ending}") for ending in (ID_LIST, LABEL_LIST))
    id_list = Output(list_path, overwrite=overwrite) if format == "npy" or not (names or is_table) else None
    has_labels = format in ("lxmert", "npy") and version.names
    label_list = has_labels and Output(labels_path, overwrite=overwrite)
    paths = npy.paths(target.path, version) if format == "npy" else {}
    arrays = {field: Output(path, overwrite=overwrite) for field, path in paths.items() if path != target.path}
    names = names or {image: str(features.position(image)) for image in ids}
    left_out = len(features) - len(names)
    for changed in () if allow_changed else changed_photographs(features, list(names)):
        del names[changed.id]
        failures.append(replace(changed, reason=f"{changed.reason}, and --allow-changed exports the earlier ones"))

    def images() -> Iterator[tuple[str, Features]]:
        for done, (image, name) in enumerate(names.items(), 1):
            yield name, _read(features, image, version)
            progress(done, len(names))

    # The files beside the output are put in place first, so that it is never without them.
    with target.draft() as draft, ExitStack() as stack:
        if format == "parquet":
            _write_parquet(draft, Table(features, version, list(names), progress))
        elif format == "npy" and id_list:
            drafts = {x: stack.enter_context(arrays[x].draft()) if x in arrays else draft for x in paths}
            npy.write(drafts, stack.enter_context(id_list.draft()), Table(features, version, list(names), progress))
        else:
            writer_of(format)(draft, images())
        if id_list or label_list:
            checked_target().withdraw_earlier(draft)
        written = {each.path for each in (id_list, label_list, *arrays.values()) if each}
        for path in {list_path, labels_path, *(_field_files(features, target.path) if paths else ())} - written:
            with suppress(FeatshardError):  # an earlier export's file would mislead, but only our own may go
                Output(path).path.unlink(missing_ok=True)
        if id_list and not is_table:
            lines = ({"id": int(name), "image": image} for image, name in names.items())
            id_list.write(msgspec.json.Encoder().encode_lines(lines))
        if label_list:  # the file has only their ids, which its readers would take for Visual Genome's
            label_list.write(msgspec.json.encode(version.names))
    seconds = time.monotonic() - started
    return ExportReport(len(names), left_out, len(failures), failures, str(list_path) if id_list else None, seconds)


def _field_files(store: FeatureStore, output: Path) -> set[Path]:
    """Those that any of its groups would have beside `output`, unless they are exports of their own."""
    paths = {path for group in store.groups() for path in npy.paths(output, store.version(group)).values()}
    return {path for path in paths - {output} if not os.path.exists(f"{path}{ID_LIST}")}


def _version(store: FeatureStore, group: str, feature_set: str | None) -> Version:
    """A kind, such as "grid", is that of the first set that has one."""
    if feature_set:
        group = group_name(feature_set, group.removeprefix(f"{feature_set}."))
    elif group not in store.groups():
        group = [*store.groups(group), group][0]
    try:
        return store.version(group)
    except NotFoundError as error:
        raise NotFoundError(f"{error} Choose one with --group.") from None


def _check_suffix(output: PathLike, format: str) -> None:
    """Other tools' files have no fixed names, so only a mix-up with a table is refused."""
    suffix = Path(output).suffix
    if (meant := SUFFIXES.get(suffix.lower(), format)) != format and not {meant, format}.isdisjoint(TABLE_FORMATS):
        raise FeatshardError(f"{output} ends in {suffix}, but --format is {format}. Change one of the two.")


def _write_parquet(path: Path, table: Table) -> None:
    from featshard.store.formats import parquet  # slow to import

    parquet.write(path, table)


def _read(store: FeatureStore, image: str, version: Version) -> Features:
    info, arrays = store.image(image), store.get(image, version.id)
    for field, names in version.names.items():
        if field in arrays and names[-1] == UNLABELLED:
            arrays[field] = np.where(arrays[field] == len(names) - 1, NO_LABEL, arrays[field])
    groups = {version.kind: arrays}
    if version.kind == "grid":
        with suppress(NotFoundError):
            groups["global"] = store.get(image, group_name(version.feature_set, "global"))
    return Features((info.width, info.height), groups)


def _check_boxes(store: FeatureStore, version: Version, ids: Sequence[str], format: str) -> None:
    sizes = ((info.width, info.height) for info in map(store.image, ids))
    if not version.has_field("boxes") or UNKNOWN_SIZE in sizes:
        raise FeatshardError(
            f"{format} needs boxes and image sizes, and {store.location} was imported without them. Use npz or hdf5."
        )
