"""Runs detectron2's own modules up to the scored proposals, in float32."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from detectron2.data.transforms import ResizeShortestEdge
from detectron2.modeling import build_model
from detectron2.modeling.roi_heads import Res5ROIHeads
from detectron2.structures import Boxes
from PIL import Image
from torch import Tensor

from featshard.compute.runtime import Runtime
from featshard.extract.detectors.detectron.checkpoint import load_checkpoint
from featshard.extract.detectors.detectron.spec import DetectronDetector
from featshard.extract.detectors.regions import Regions
from featshard.extract.detectors.selection import Candidates
from featshard.extract.detectors.two_stage import TwoStageInput, to_regions
from featshard.extract.producer import Photo
from featshard.extract.weights import WeightsError

BOXES_AT_A_TIME = 64  # a C4 head would otherwise hold gigabytes for 1,000 proposals


class DetectronNetwork:
    def __init__(self, recipe: DetectronDetector, runtime: Runtime) -> None:
        self._recipe, self._runtime = recipe, runtime
        try:
            self._model = build_model(recipe.config).eval()
        except (AssertionError, KeyError) as error:  # a part that only the user's own code registers
            raise WeightsError(f"detectron2 cannot build {recipe.origin}: {error}") from error
        load_checkpoint(self._model, recipe.weights.here())
        self._model.to(runtime.device)

    def prepare(self, photo: Photo) -> TwoStageInput:
        inputs, image = self._recipe.config.INPUT, photo.image
        if inputs.MIN_SIZE_TEST:
            height, width = ResizeShortestEdge.get_output_shape(
                image.height, image.width, inputs.MIN_SIZE_TEST, inputs.MAX_SIZE_TEST
            )
            image = image.resize((max(1, width), max(1, height)), Image.Resampling.BILINEAR)
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1).float()
        pixels = pixels.flip(0) if inputs.FORMAT == "BGR" else pixels
        return TwoStageInput.of(photo, pixels, self._recipe.takes_boxes, self._runtime.on_gpu)

    def __call__(self, inputs: Sequence[TwoStageInput]) -> list[Regions]:
        """One image at a time: padding to a neighbour's size would change the result."""
        return [to_regions(self._candidates(image), image, self._recipe.selection) for image in inputs]

    def _candidates(self, image: TwoStageInput) -> Candidates:
        batch = self._model.preprocess_image([{"image": image.pixels}])
        maps = self._model.backbone(batch.tensor)
        if image.given_boxes is None:
            proposals = self._model.proposal_generator(batch, maps)[0][0].proposal_boxes.tensor
        else:
            proposals = image.frame.to_resized(image.given_boxes.to(self._runtime.device))
        outputs = [self._box_head(maps, boxes) for boxes in proposals.split(BOXES_AT_A_TIME)]
        features, logits, deltas = (torch.cat(parts) for parts in zip(*outputs, strict=True))
        class_scores = logits.softmax(dim=1)[:, :-1]
        if deltas.shape[1] > 4:  # else one set of deltas serves every class
            deltas = deltas.unflatten(1, (-1, 4))[torch.arange(len(deltas)), class_scores.argmax(dim=1)]
        refined = self._model.roi_heads.box_predictor.box2box_transform.apply_deltas(deltas, proposals)
        return Candidates(features, class_scores, proposals, refined)

    def _box_head(self, maps: dict[str, Any], boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        heads = self._model.roi_heads
        levels = [maps[name] for name in heads.in_features]
        if isinstance(heads, Res5ROIHeads):
            features = heads.res5(heads.pooler(levels, [Boxes(boxes)])).mean(dim=(2, 3))
        else:
            features = heads.box_head(heads.box_pooler(levels, [Boxes(boxes)]))
        logits, deltas = heads.box_predictor(features)
        return features.mean(dim=(2, 3)) if features.dim() > 2 else features, logits, deltas
