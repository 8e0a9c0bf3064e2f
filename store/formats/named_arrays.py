"""Tells what an image's arrays are, by their shapes and by the names that tools commonly give them."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from featshard.store.formats.rows import UNKNOWN_SIZE, Features, PassOver, RowError, as_features, as_regions, as_size
from featshard.store.layout.records import Arrays
from featshard.store.wording import examples

Loader = Callable[[], NDArray[Any]]
_NAMES = {  # of several that an image has, the first counts
    "id": ("image_id", "img_id", "id"),
    "features": ("feat", "z", "features", "feature", "feats", "x", "arr_0"),
    "grid": ("grids", "grid"),
    "global": ("fc",),
    "boxes": ("boxes", "bbox", "bboxes", "box"),
    "count": ("num_boxes", "num_bbox"),
    "width": ("width", "image_w", "img_w", "image_width"),
    "height": ("height", "image_h", "img_h", "image_height"),
    "size": ("size",),
    "labels": ("objects_id",),
    "label_scores": ("objects_conf",),
    "attributes": ("attrs_id",),
    "attribute_scores": ("attrs_conf",),
}
_ROLES = {name: role for role, names in _NAMES.items() for name in names}
_RANKS = {name: rank for rank, name in enumerate(_ROLES)}


def role_of(name: str) -> str | None:
    return _ROLES.get(_plain(name))


def from_named(arrays: Mapping[str, Loader], pass_over: PassOver, *, height_first: bool) -> Features:
    """Only the arrays that are used are loaded, and `pass_over` gets the others' names. `height_first` is the order
    within an array called size."""
    unused = sorted(arrays, key=lambda name: _RANKS.get(_plain(name), 0))

    def take(role: str, fits: Callable[[NDArray[Any]], bool] = lambda _: True) -> NDArray[Any] | None:
        name = next((each for each in unused if role_of(each) == role), None)
        if name is None or not fits(array := arrays[name]()):
            return None
        unused.remove(name)
        return array

    groups: dict[str, Arrays] = {}
    features = take("features")
    if features is not None and features.ndim < 3:
        boxes, count = take("boxes"), take("count", lambda count: count.size == 1)
        rows = count.item() if count is not None else len(boxes) if boxes is not None and boxes.ndim else None
        is_turned = features.ndim == 2 and len(features) != rows == features.shape[1]  # a column for each region
        groups["regions"], features = as_regions(features.T if is_turned else features, boxes), None
    grid = take("grid", _is_grid) if features is None else features
    if grid is not None:
        cells = as_features(grid := _as_cells(grid))
        whole = take("global")
        whole = grid.mean(axis=(0, 1), dtype=np.float32) if whole is None else whole.ravel()
        groups |= {"grid": {"features": cells}, "global": {"features": as_features(whole)}}
    if not groups:
        raise RowError(f"it has {examples(arrays)}, and neither features (feat, features or x) nor a square grid")
    size = UNKNOWN_SIZE
    if {"width", "height"} <= set(map(role_of, unused)):
        size = as_size(*(np.asarray(take(side)).squeeze() for side in ("width", "height")))
    elif (sides := take("size", lambda sides: sides.size == 2)) is not None:
        size = as_size(*sides.ravel()[:: -1 if height_first else 1])
    for name in unused:
        pass_over(name)
    return Features(size, groups)


def _plain(name: str) -> str:
    return name.strip().lower().replace(" ", "_")


def _is_grid(array: NDArray[Any]) -> bool:
    """A list of cells does not say how wide its grid is, unless it is a square."""
    return array.ndim > 2 or (array.ndim == 2 and math.isqrt(len(array)) ** 2 == len(array))


def _as_cells(grid: NDArray[Any]) -> NDArray[Any]:
    """Rows, columns and channels."""
    if grid.ndim == 2:
        grid = grid.reshape(math.isqrt(len(grid)), math.isqrt(len(grid)), grid.shape[1])
    elif grid.ndim == 4 and len(grid) == 1:  # a batch of one
        grid = grid[0]
    if grid.ndim != 3 or not grid.size:
        raise RowError(f"its features have the shape {grid.shape}, which is neither regions nor a grid")
    has_channels_first = len(grid) > 4 * max(grid.shape[1:])  # as PyTorch has them
    return np.moveaxis(grid, 0, -1) if has_channels_first else grid
