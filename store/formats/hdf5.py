"""Meshed-memory's HDF5 file and its relatives: root datasets such as <id>_features, <id>_boxes and <id>_grids."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from featshard.store.errors import FeatshardError
from featshard.store.formats.named_arrays import Loader, from_named, role_of
from featshard.store.formats.rows import Features, PassOver, Row, RowError, check_value_count
from featshard.store.wording import examples

FEATURES, BOXES = "_features", "_boxes"
SIDES = ("width", "height")  # our attributes, which the peer's loader passes over


def read(path: Path, pass_over: PassOver) -> Iterator[Row]:
    status = path.stat()
    try:
        with h5py.File(path, locking=False) as file:
            if not (images := _keys_by_image(list(file), pass_over)) and len(file):
                raise FeatshardError(
                    f"{path} has no datasets named <id>{FEATURES} or <id>_grids. It has {examples(list(file))}."
                )
            for name, keys in images.items():
                stamp = xxh3_64_intdigest(ascii((name, status.st_size, status.st_ctime_ns)).encode())
                place = keys.get(FEATURES[1:]) or next(iter(keys.values()))
                yield Row(name, place, stamp, partial(_decode, file, keys, pass_over))
    except (OSError, RuntimeError) as error:
        raise FeatshardError(f"{path} is not a whole HDF5 file: {error}") from None


def write(path: Path, images: Iterable[tuple[str, Features]]) -> None:
    with h5py.File(path, "w") as file:
        for name, (size, groups) in images:
            regions = groups["regions"]
            features = file.create_dataset(name + FEATURES, data=regions["features"].astype(np.float32))
            features.attrs.update(zip(SIDES, size, strict=True))
            if "boxes" in regions:
                file[name + BOXES] = regions["boxes"]


def _keys_by_image(keys: list[str], pass_over: PassOver) -> dict[str, dict[str, str]]:
    """For each image, its datasets by what follows its id."""
    parts = (key.rpartition("_") for key in keys)
    images: dict[str, dict[str, str]] = {
        image: {} for image, _, ending in parts if image and ending.startswith(("feat", "grid")) and role_of(ending)
    }
    for key in keys:
        image = key.rpartition("_")[0]
        while image and image not in images:  # an ending such as cls_prob
            image = image.rpartition("_")[0]
        if image:
            images[image][key[len(image) + 1 :]] = key
        else:
            pass_over(f"the dataset {key}")
    return images


def _decode(file: h5py.File, keys: Mapping[str, str], pass_over: PassOver) -> Features:
    try:
        arrays: dict[str, Loader] = {ending: partial(_load, file, key) for ending, key in keys.items()}
        attributes = file[keys[FEATURES[1:]]].attrs if FEATURES[1:] in keys else {}
        arrays |= {side: partial(np.asarray, attributes[side]) for side in SIDES if side in attributes}
        return from_named(arrays, lambda name: pass_over(f"the datasets *_{name}"), height_first=True)
    except (OSError, KeyError, RuntimeError, TypeError) as error:
        raise RowError(f"it cannot be read: {error}") from None


def _load(file: h5py.File, key: str) -> NDArray[Any]:
    dataset = file[key]
    # Links and external storage would let a file that someone sent copy our own files into the store.
    if not isinstance(dataset, h5py.Dataset) or dataset.file != file or dataset.external or dataset.is_virtual:
        raise RowError("it is not an array inside this file")
    if dataset.size and not dataset.id.get_storage_size():
        raise RowError("it was never written")  # HDF5 would answer with zeros
    check_value_count(dataset.size or 0)
    return np.asarray(dataset)
