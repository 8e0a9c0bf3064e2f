"""What the user asks to have extracted."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, get_args

Selection = Literal["nms", "caffe", "caffe-adaptive"]
GROUPS = ("regions", "grid", "global", "concepts")
SELECTIONS = get_args(Selection)


class Preset(NamedTuple):
    detector: str
    backbone: str


PRESETS = {
    "paper": Preset("unc-nlp/frcnn-vg-finetuned", "timm/resnet152.tv_in1k"),
    "compact": Preset("facebook/detr-resnet-50", "timm/resnet50.a1_in1k"),
}


class MovedWeights(NamedTuple):
    """Where local weights are now, if not where a store or a run remembers them."""

    detector: Path | None = None
    backbone: Path | None = None


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    preset: str = "paper"
    features: tuple[str, ...] = GROUPS
    detector: str | None = None
    detector_weights: Path | None = None
    detector_size: tuple[int, int] | None = None  # the short side, and the most for the long one
    selection: Selection | None = None
    given_boxes: bool = False
    backbone: str | None = None
    backbone_weights: Path | None = None
