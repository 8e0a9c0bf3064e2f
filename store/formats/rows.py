"""One image on its way between a store and another tool's file."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from featshard.store.layout.records import Arrays, is_finite
from featshard.store.wording import quoted

UNKNOWN_SIZE = (0, 0)
NO_LABEL = -1
MOST_REGIONS = 10_000
MOST_VALUES = 32 << 20
LARGEST_SIDE = 2**31 - 1
PassOver = Callable[[str], None]  # told of each kind of array, column or file that a reader does not use


class RowError(Exception):
    """Why one row cannot be imported. The caller says which."""


class Features(NamedTuple):
    size: tuple[int, int]  # width and height
    groups: Mapping[str, Arrays]


class Row(NamedTuple):
    name: str  # the image, as the file calls it
    place: str  # where in the file, for messages
    stamp: int  # changes when the row does, and saves decoding it when it does not
    decode: Callable[[], Features]

    @classmethod
    def unreadable(cls, name: str, place: str, reason: str) -> "Row":
        def refuse() -> Features:
            raise RowError(reason)

        return cls(name, place, 0, refuse)


def extent(size: tuple[int, int], boxes: NDArray[Any]) -> tuple[int, int]:
    """The image's size, or where its file did not give one, as far as its boxes reach."""
    if size != UNKNOWN_SIZE:
        return size
    width, height = np.ceil(boxes.reshape(-1, 4)[:, 2:].max(axis=0, initial=1)).tolist()
    return int(width), int(height)


def as_features(values: NDArray[Any]) -> NDArray[np.float16]:
    if values.dtype.kind != "f":
        raise RowError(f"its features are {values.dtype}, not floating-point numbers")
    with np.errstate(over="ignore"):
        features = values.astype(np.float16)
    if not is_finite(features):
        raise RowError("its features hold NaN, infinity or a value beyond float16's 65,504")
    return features


def as_regions(features: NDArray[Any], boxes: NDArray[Any] | None) -> Arrays:
    if features.ndim != 2 or len(features) > MOST_REGIONS or not features.shape[1]:
        raise RowError(f"its features have the shape {features.shape}, not (up to {MOST_REGIONS:,} regions, width)")
    if boxes is None:
        return {"features": as_features(features)}
    if boxes.shape != (len(features), 4) or boxes.dtype.kind not in "fiu" or not np.isfinite(boxes).all():
        raise RowError(f"its boxes are not {len(features)} rows of four numbers")
    return {"features": as_features(features), "boxes": boxes.astype(np.float32)}


def as_size(width: Any, height: Any) -> tuple[int, int]:
    """Tables of numbers often turn 640 into 640.0."""
    return _pixels("width", width), _pixels("height", height)


def _pixels(side: str, value: Any) -> int:
    with suppress(TypeError, ValueError):
        if (number := float(value)).is_integer() and 0 <= number <= LARGEST_SIDE:
            return int(number)
    shown = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    raise RowError(f"its {side} is {quoted(shown)}, which is no count of pixels")


def check_value_count(count: int) -> None:
    """Before reading an array: a small compressed file can declare a vast one."""
    if count > MOST_VALUES:
        raise RowError(f"it has {count:,} values, and the limit is {MOST_VALUES:,}")
