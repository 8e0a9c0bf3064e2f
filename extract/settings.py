"""What the user asks to have extracted."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from featshard.store.errors import FeatshardError, check_choice

Selection = Literal["nms", "caffe", "caffe-adaptive"]
SELECTIONS = get_args(Selection)
SMALLEST_INPUT, LARGEST_INPUT = 32, 4000
DETR, SIGLIP = "facebook/detr-resnet-50", "google/siglip2-base-patch16-224"


class Preset(NamedTuple):
    detector: str
    backbone: str
    names_regions: bool = False  # by their similarity to text


PRESETS = {
    "siglip": Preset(DETR, SIGLIP, names_regions=True),
    "paper": Preset("frcnn", "timm/resnet152.tv_in1k"),
    "compact": Preset(DETR, "timm/resnet50.a1_in1k"),
}
DEFAULT_PRESET = "siglip"
REVISIONS = {
    DETR: "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b",
    SIGLIP: "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
}


class MovedWeights(NamedTuple):
    """Where local weights are now, if not where a store or a run remembers them."""

    detector: Path | None = None
    backbone: Path | None = None


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """What is None comes from the store, or else from the preset."""

    preset: str | None = None
    feature_set: str | None = None
    features: tuple[str, ...] | None = None
    detector: str | None = None
    detector_weights: Path | None = None
    detector_size: tuple[int, int] | None = None  # the short side, and the most for the long one
    selection: Selection | None = None
    given_boxes: bool = False
    backbone: str | None = None
    backbone_weights: Path | None = None
    objects: tuple[str, ...] | None = None
    attributes: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        check_choice("preset", self.preset or DEFAULT_PRESET, PRESETS)
        check_choice("selection", self.selection or "nms", SELECTIONS)
        if self.feature_set is not None and not re.fullmatch(r"\w[\w-]{0,39}", self.feature_set, re.ASCII):
            raise FeatshardError(f"--set {self.feature_set!r}: use up to 40 ASCII letters, digits, - and _.")
        if self.selection and self.given_boxes:
            raise FeatshardError("--selection has nothing to choose from with --boxes: every given box is kept.")
        if (size := self.detector_size) and not SMALLEST_INPUT <= size[0] <= size[1] <= LARGEST_INPUT:
            raise FeatshardError(f"--detector-size needs {SMALLEST_INPUT} ≤ short side ≤ long side ≤ {LARGEST_INPUT}.")
