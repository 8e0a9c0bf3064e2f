"""ImageCaptioning.pytorch's folders: NAME_att/<id>.npz, NAME_fc/<id>.npy and NAME_box/<id>.npy."""

import math
import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from featshard.store.errors import FeatshardError
from featshard.store.formats.rows import (
    UNKNOWN_SIZE,
    Features,
    Row,
    RowError,
    as_features,
    as_regions,
    as_size,
    check_value_count,
)
from featshard.store.threads import map_ahead

PREFIXES = {"regions": "cocobu", "grid": "cocotalk"}
SIZE = "size"  # our addition, which the peer's loader passes over


def read(path: Path) -> Iterator[Row]:
    """`path` is the _att folder, or the folder that holds it."""
    folder = _attention_folder(path)
    siblings = (folder.with_name(folder.name.removesuffix("_att") + ending) for ending in ("_fc", "_box"))
    means, boxes = (each if each.is_dir() else None for each in siblings)
    for file_name in sorted(os.listdir(folder)):
        name, suffix = os.path.splitext(file_name)
        if suffix.lower() == ".npz" and not name.startswith("."):
            files = (folder / file_name, means and means / f"{name}.npy", boxes and boxes / f"{name}.npy")
            states = [(each.stat().st_size, each.stat().st_ctime_ns) for each in files if each and each.exists()]
            yield Row(name, file_name, xxh3_64_intdigest(ascii((name, states)).encode()), partial(_decode, *files))


def write(path: Path, images: Iterable[tuple[str, Features]]) -> None:
    def write_one(image: tuple[str, Features]) -> None:
        name, (size, groups) = image
        group, arrays = next(iter(groups.items()))
        features = arrays["features"].astype(np.float32)

        def place(ending: str, file_name: str) -> Path:
            folder = path / f"{PREFIXES[group]}_{ending}"
            folder.mkdir(parents=True, exist_ok=True)
            return folder / file_name

        with zipfile.ZipFile(place("att", f"{name}.npz"), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for key, array in (("feat", features), (SIZE, np.array(size))):
                with archive.open(f"{key}.npy", "w") as member:
                    npy.write_array(member, array)
        rows = features.reshape(-1, features.shape[-1])
        whole = groups["global"]["features"] if "global" in groups else rows.sum(axis=0) / max(1, len(rows))
        np.save(place("fc", f"{name}.npy"), whole.astype(np.float32))
        if "boxes" in arrays:
            np.save(place("box", f"{name}.npy"), arrays["boxes"])

    threads = os.cpu_count() or 1
    for _ in map_ahead(write_one, images, threads=threads, ahead=2 * threads):
        pass


def _attention_folder(path: Path) -> Path:
    inside = sorted(path.glob("*_att/"))
    if len(inside) > 1:
        raise FeatshardError(f"{path} holds {' and '.join(each.name for each in inside)}. Give one of them.")
    if not path.is_dir():
        raise FeatshardError(f"{path} is not a folder of .npz files, such as cocobu_att.")
    return (inside[0] if inside else path).absolute()


def _decode(attention: Path, mean: Path | None, boxes: Path | None) -> Features:
    try:
        with zipfile.ZipFile(attention) as archive:
            names = [f"{key}.npy" for key in ("feat", "z", SIZE)]
            arrays = {name[:-4]: _load(archive.open(name)) for name in names if name in archive.namelist()}
        features = arrays.get("feat", arrays.get("z"))
        if features is None:
            raise RowError("it has no array named feat or z")
        size = as_size(*arrays[SIZE]) if SIZE in arrays and arrays[SIZE].shape == (2,) else UNKNOWN_SIZE
        if features.ndim != 3:  # the _fc file of regions is only their mean
            return Features(size, {"regions": as_regions(features, _load(boxes.open("rb")) if boxes else None)})
        whole = _load(mean.open("rb")).ravel() if mean else features.mean(axis=(0, 1), dtype=np.float32)
        return Features(size, {"grid": {"features": as_features(features)}, "global": {"features": as_features(whole)}})
    except (
        OSError,
        EOFError,
        ValueError,
        RuntimeError,
        SyntaxError,
        TokenError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise RowError(f"it cannot be read: {error}") from None


def _load(file: IO[bytes]) -> NDArray[Any]:
    with file:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        check_value_count(math.prod(read_header(file)[0]))
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)
