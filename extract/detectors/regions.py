"""A detector's answer for one image, and the concepts that follow from it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from featshard.store.layout.records import Arrays


@dataclass(frozen=True, kw_only=True)
class Regions:
    features: Tensor
    boxes: Tensor  # in pixels of the upright original
    labels: Tensor
    label_scores: Tensor
    class_scores: Tensor  # (detections, classes), without the background
    attributes: Tensor | None = None
    attribute_scores: Tensor | None = None

    def arrays(self) -> Arrays:
        tensors = {
            "features": self.features.half(),
            "boxes": self.boxes,
            "labels": self.labels.int(),
            "label_scores": self.label_scores,
        }
        if self.attributes is not None and self.attribute_scores is not None:
            tensors |= {"attributes": self.attributes.int(), "attribute_scores": self.attribute_scores}
        return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}

    def concepts(self, count: int) -> Arrays:
        """Noisy-OR: the chance that at least one detection is of the class."""
        absent = torch.log1p(-self.class_scores.double().clamp(max=1 - 1e-9)).sum(dim=0)
        # Ranked before the sum leaves the log scale, where several classes would round to 1.
        absent, words = absent.sort(stable=True)
        scores = -torch.expm1(absent[:count])
        return {"words": words[:count].int().cpu().numpy(), "scores": scores.float().abs().cpu().numpy()}
