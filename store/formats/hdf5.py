"""Meshed-memory's HDF5 file: the root datasets <id>_features and, if it has boxes, <id>_boxes."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from featshard.store.errors import FeatshardError
from featshard.store.formats.rows import UNKNOWN_SIZE, Features, Row, RowError, as_regions, as_size, check_value_count

FEATURES, BOXES = "_features", "_boxes"
SIDES = ("width", "height")  # our attributes, which the peer's loader passes over


def read(path: Path) -> Iterator[Row]:
    status = path.stat()
    try:
        with h5py.File(path, locking=False) as file:
            names = [key.removesuffix(FEATURES) for key in file if key.endswith(FEATURES)]
            for name in names:
                stamp = xxh3_64_intdigest(ascii((name, status.st_size, status.st_ctime_ns)).encode())
                yield Row(name, name + FEATURES, stamp, partial(_decode, file, name))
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


def _decode(file: h5py.File, name: str) -> Features:
    try:
        features, boxes = file[name + FEATURES], file.get(name + BOXES)
        size = as_size(*(features.attrs.get(side, unknown) for side, unknown in zip(SIDES, UNKNOWN_SIZE, strict=True)))
        return Features(
            size, {"regions": as_regions(_load(file, features), None if boxes is None else _load(file, boxes))}
        )
    except (OSError, KeyError, RuntimeError, TypeError) as error:
        raise RowError(f"it cannot be read: {error}") from None


def _load(file: h5py.File, dataset: Any) -> NDArray[Any]:
    # Links and external storage would let a file that someone sent copy our own files into the store.
    if not isinstance(dataset, h5py.Dataset) or dataset.file != file or dataset.external or dataset.is_virtual:
        raise RowError("it is not an array inside this file")
    if dataset.size and not dataset.id.get_storage_size():
        raise RowError("it was never written")  # HDF5 would answer with zeros
    check_value_count(dataset.size or 0)
    return np.asarray(dataset)
