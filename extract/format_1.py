"""The first release stored no specs. They are read from the sentences in its recipes, which never change."""

import re
from pathlib import Path
from typing import Any

from featshard.store.layout.versions import Version
from featshard.store.presence import is_file


def spec_in_prose(version: Version) -> dict[str, Any] | None:
    if origin := version.models.get("backbone"):
        name, weights = version.models.get("timm name", origin), _if_local(origin)
        config = Path(origin).with_name("config.json")  # of a folder that was given, and that decided the model
        if weights and is_file(config) and f'"{version.recipe["backbone"]["model"]}"'.encode() in config.read_bytes():
            weights = str(config.parent)
        return {"family": "resnet", "name": name if "/" in name else f"timm/{name}", "weights": weights}
    if not (origin := version.models.get("detector")):
        return None
    recipe, weights = version.recipe["detector"], _if_local(origin)
    if recipe["model"] == "detr":
        return {"family": "detr", "name": "facebook/detr-resnet-50" if weights else origin, "weights": weights}
    sides = re.match(r"([1-9]\d*)/(\d+)", recipe["resize"])
    model = {"family": "frcnn", "name": "frcnn", "weights": weights}
    return (model if not origin.startswith("detectron2:") else {"family": "detectron2", "name": origin}) | {
        "size": sides and (int(sides[1]), int(sides[2])),
        "selection": "nms" if version.keyed_by_boxes else recipe["selection"],
        "given_boxes": version.keyed_by_boxes,
    }


def _if_local(origin: str) -> str | None:
    return origin if Path(origin).is_absolute() else None
