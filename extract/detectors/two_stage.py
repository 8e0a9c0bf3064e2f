"""What the Faster R-CNN back ends share: their input, and the step from proposals to regions."""

from typing import NamedTuple

import torch
from torch import Tensor

from featshard.extract.detectors.regions import Regions
from featshard.extract.detectors.selection import Candidates, Frame, choose
from featshard.extract.producer import Photo
from featshard.extract.settings import Selection


class TwoStageInput(NamedTuple):
    pixels: Tensor
    frame: Frame
    given_boxes: Tensor | None  # in pixels of the original

    @classmethod
    def of(cls, photo: Photo, pixels: Tensor, takes_boxes: bool, pinned: bool) -> "TwoStageInput":
        """The photograph's given boxes may be meant for another set."""
        boxes = torch.tensor(photo.given_boxes) if takes_boxes else None
        frame = Frame(photo.image.size, (pixels.shape[-2], pixels.shape[-1]))
        return cls(pixels.pin_memory() if pinned else pixels, frame, boxes)


def to_regions(candidates: Candidates, image: TwoStageInput, selection: Selection) -> Regions:
    """Given boxes are all kept, as given."""
    if image.given_boxes is None:
        kept, boxes, _ = choose(candidates, image.frame, selection)
    else:
        boxes = image.given_boxes
        kept = torch.arange(len(boxes), device=candidates.features.device)
    class_scores = candidates.class_scores[kept]
    scores, labels = class_scores.max(dim=1)
    features = candidates.features[kept]
    return Regions(features=features, boxes=boxes, labels=labels, label_scores=scores, class_scores=class_scores)
