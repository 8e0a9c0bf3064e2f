"""Reads the boxes that the user wants features for, and finds the image that each belongs to."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from featshard.pipelines.paths import PathLike, user_path
from featshard.store.errors import FeatshardError
from featshard.store.names import NameFinder

type Boxes = NDArray[np.float32]
BoxSource = PathLike | Mapping[Any, Any]
MOST_BOXES = 1000
LAYOUTS = 'Give JSON such as {"photo.jpg": [[x1, y1, x2, y2], ...]}, or a COCO instances file.'


class GivenBoxes:
    def __init__(self, source: BoxSource, ignore_folders: bool = False) -> None:
        self._ignore_folders = ignore_folders
        self._origin = "boxes" if isinstance(source, Mapping) else str(source)
        by_name = source if isinstance(source, Mapping) else self._read(user_path(source))
        named = ((key if isinstance(key, str) else f"{key:012}", boxes) for key, boxes in by_name.items())  # COCO's
        self._by_name = {name: self._checked(name, boxes) for name, boxes in named}
        largest = max((boxes.max(initial=0) for boxes in self._by_name.values()), default=0)
        if 0 < largest <= 1:
            raise FeatshardError(f"{self._origin}: no coordinate is above 1. Give boxes in pixels, not as fractions.")

    def for_images(self, ids: Sequence[str]) -> dict[str, Boxes]:
        """By id. Boxes of images that are not in this job are passed over."""
        finder = NameFinder(ids, "this job", ignore_folders=self._ignore_folders)
        found = finder.match(self._by_name, self._origin)
        for image_id, names in found.items():
            if len(names) > 1:
                raise FeatshardError(f"{self._origin} lists {image_id} twice, the second time as {names[1]!r}.")
        if not found:
            theirs = next(iter(self._by_name), "nothing")
            raise FeatshardError(
                f"{self._origin} names none of the images: it has {theirs!r}, and they are like {ids[0]!r}."
                + finder.folder_advice(self._by_name)
            )
        return {image_id: self._by_name[name] for image_id, [name] in found.items()}

    def _read(self, path: Path) -> Mapping[Any, Any]:
        try:
            content = json.loads(path.read_bytes(), object_pairs_hook=self._without_repeats)
        except (ValueError, RecursionError) as error:
            raise FeatshardError(f"{path} is not JSON: {error}. {LAYOUTS}") from None
        if not isinstance(content, dict):
            raise FeatshardError(f"{path} is not a JSON object. {LAYOUTS}")
        if "annotations" not in content:
            return content
        try:
            return _from_coco(content)
        except (KeyError, TypeError, ValueError) as error:
            raise FeatshardError(f"{path} is not a whole COCO instances file ({error!r}). {LAYOUTS}") from None

    def _without_repeats(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(content := dict(pairs)) < len(pairs):
            repeated = next(key for key, value in pairs if content.pop(key, pairs) is pairs)
            raise FeatshardError(f"{self._origin} lists {repeated!r} twice.")
        return content

    def _checked(self, name: Any, listed: Any) -> Boxes:
        try:
            boxes = np.array(listed, np.float32)
        except (TypeError, ValueError):
            boxes = None
        if boxes is None or (boxes.shape != (0,) and boxes.shape[1:] != (4,)):
            raise FeatshardError(f"{self._origin}: the boxes of {name!r} are not lists of four numbers. {LAYOUTS}")
        boxes = boxes.reshape(-1, 4)
        if len(boxes) > MOST_BOXES:
            raise FeatshardError(f"{self._origin}: {name!r} has {len(boxes):,} boxes, and the limit is {MOST_BOXES:,}.")
        if not (is_valid := np.isfinite(boxes).all(axis=1) & (boxes[:, 2:] >= boxes[:, :2]).all(axis=1)).all():
            box = boxes[~is_valid][0].tolist()
            raise FeatshardError(
                f"{self._origin}: {name!r} has the box {box}. Give finite corners, not a width and height."
            )
        return boxes


def boxes_digest(boxes: Boxes) -> int:
    return xxh3_64_intdigest(boxes.tobytes())


def _from_coco(content: dict[str, Any]) -> dict[str, list[list[float]]]:
    names = {image["id"]: image["file_name"] for image in content["images"]}
    if not all(isinstance(name, str) for name in names.values()):
        raise ValueError("an image has no file_name")
    boxes: dict[str, list[list[float]]] = {name: [] for name in names.values()}
    for annotation in content["annotations"]:
        x, y, width, height = map(float, annotation["bbox"])
        boxes[names[annotation["image_id"]]].append([x, y, x + width, y + height])
    return boxes
