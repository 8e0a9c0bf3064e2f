"""A file of arrays for each image. ImageCaptioning.pytorch has NAME_att/<id>.npz, NAME_fc/<id>.npy and
NAME_box/<id>.npy; other tools keep everything in <id>.npz, or have <id>.npy."""

import math
import os
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from featshard.store.errors import FeatshardError
from featshard.store.formats.named_arrays import Loader, from_named, role_of
from featshard.store.formats.rows import Features, PassOver, Row, RowError, check_value_count
from featshard.store.presence import exists, is_folder
from featshard.store.threads import map_ahead

PREFIXES = {"regions": "cocobu", "grid": "cocotalk"}
SIZE = "size"  # width and height: our addition, which the peer's loader passes over
INFO = "info"  # MMF's <id>_info.npy
_DAMAGE = (OSError, EOFError, ValueError, RuntimeError, SyntaxError, TokenError, zipfile.BadZipFile, zlib.error)


def read(path: Path, pass_over: PassOver) -> Iterator[Row]:
    """`path` is the folder of features, or the folder that holds it under a name that ends in _att."""
    folder = _feature_folder(path)
    endings = {"fc": "_fc", "boxes": "_box"}
    siblings = {key: folder.with_name(folder.name.removesuffix("_att") + ending) for key, ending in endings.items()}
    siblings = {key: each for key, each in siblings.items() if is_folder(each)}
    for name, (file, parts) in _files_by_image(folder, pass_over).items():
        parts |= {key: each / f"{name}.npy" for key, each in siblings.items()}
        states = [(each.stat().st_size, each.stat().st_ctime_ns) for each in (file, *parts.values()) if exists(each)]
        stamp = xxh3_64_intdigest(ascii((name, states)).encode())
        yield Row(name, file.name, stamp, partial(_decode, file, parts, pass_over))


def folder_names(group: str) -> list[str]:
    """What `write` puts into its folder."""
    return [f"{PREFIXES[group]}_{ending}" for ending in ("att", "fc", "box")]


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


def _feature_folder(path: Path) -> Path:
    inside = sorted(path.glob("*_att/"))
    if len(inside) > 1:
        raise FeatshardError(f"{path} holds {' and '.join(each.name for each in inside)}. Give one of them.")
    if not is_folder(path):
        raise FeatshardError(f"{path} is not a folder of .npz or .npy files, such as cocobu_att.")
    if is_folder(attention := path.parent / f"{path.name.removesuffix('_box')}_att") and path.name.endswith("_box"):
        raise FeatshardError(f"{path} holds only boxes. Give {attention}, which brings them along.")
    return Path(os.path.abspath(inside[0] if inside else path))


def _files_by_image(folder: Path, pass_over: PassOver) -> dict[str, tuple[Path, dict[str, Path]]]:
    """Each image's file, and by their endings those such as <id>_boxes.npy."""
    names = [os.path.splitext(each) for each in sorted(os.listdir(folder)) if not each.startswith(".")]
    main = ".npz" if any(suffix.lower() == ".npz" for _, suffix in names) else ".npy"
    images: dict[str, tuple[Path, dict[str, Path]]] = {}
    for name, suffix in sorted(names, key=lambda each: each[0]):  # an image before its other files
        file, (image, _, ending) = folder / (name + suffix), name.rpartition("_")
        belongs_to_another = suffix.lower() == ".npy" and image in images
        if belongs_to_another and ending == INFO:
            pass_over(f"the files *_{INFO}.npy (pickles, which are never loaded)")
        elif belongs_to_another and role_of(ending) == "boxes":
            images[image][1][ending] = file
        elif suffix.lower() == main:
            images[name] = file, {}
        else:
            pass_over(f"the folder {file.name}" if is_folder(file) else f"the files *{suffix}" if suffix else file.name)
    return images


def _decode(file: Path, parts: Mapping[str, Path], pass_over: PassOver) -> Features:
    try:
        with ExitStack() as stack:
            openers: dict[str, Callable[[], IO[bytes]]] = {"features": partial(_open, file)}
            if file.suffix.lower() == ".npz":
                archive = stack.enter_context(zipfile.ZipFile(file))
                openers = {name.removesuffix(".npy"): partial(archive.open, name) for name in archive.namelist()}
            openers |= {key: partial(_open, path) for key, path in parts.items()}
            arrays: dict[str, Loader] = {key: partial(_load, key, opener) for key, opener in openers.items()}
            return from_named(arrays, lambda name: pass_over(f"the arrays named {name}"), height_first=False)
    except _DAMAGE as error:
        raise RowError(f"it cannot be read: {error}") from None


def _open(path: Path) -> IO[bytes]:
    return path.open("rb")


def _load(name: str, opener: Callable[[], IO[bytes]]) -> NDArray[Any]:
    with opener() as file:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
        if dtype.hasobject:
            raise RowError(f"its array {name} is a pickle, which could run code and is never loaded")
        check_value_count(math.prod(shape))
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)
