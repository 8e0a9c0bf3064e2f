"""Puts the network's parts together."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from featshard.compute.runtime import Runtime
from featshard.extract.checkpoints import check_fit, read_tensors
from featshard.extract.detectors.frcnn import layout
from featshard.extract.detectors.frcnn.head import BoxHead, Predictor, Quarters
from featshard.extract.detectors.frcnn.near_ties import near_ties
from featshard.extract.detectors.frcnn.preprocessing import network_input
from featshard.extract.detectors.frcnn.screening import screen
from featshard.extract.detectors.frcnn.spec import FrcnnDetector
from featshard.extract.detectors.frcnn.trunk import Proposer, Trunk
from featshard.extract.detectors.regions import Regions
from featshard.extract.detectors.selection import Candidates, choose
from featshard.extract.detectors.two_stage import TwoStageInput, to_regions
from featshard.extract.producer import Photo


class FasterRcnn:
    def __init__(self, recipe: FrcnnDetector, runtime: Runtime) -> None:
        path = recipe.weights.here()
        tensors = read_tensors(path)
        check_fit(path, "the bottom-up Faster R-CNN", tensors, layout.expected_shapes())
        self._recipe, self._runtime = recipe, runtime
        # Rounding before the proposals changes which boxes there are: half of them, with bfloat16.
        self.trunk = Trunk(tensors, runtime.in_float32())
        self.proposer = Proposer(tensors, runtime.in_float32())
        self.head = BoxHead(tensors, runtime)
        settles_ties = recipe.screens(runtime) and runtime.dtype != torch.float32
        self._exact_head = BoxHead(tensors, runtime.in_float32()) if settles_ties else None
        self.predictor = Predictor(tensors, runtime)

    def prepare(self, photo: Photo) -> TwoStageInput:
        pixels = network_input(photo.image, *self._recipe.size)
        return TwoStageInput.of(photo, pixels, self._recipe.takes_boxes, self._runtime.on_gpu)

    def __call__(self, inputs: Sequence[TwoStageInput]) -> list[Regions]:
        """The trunk takes one image at a time, since padding would change its result; the head takes the
        boxes of all of them together."""
        maps = [self.trunk(image.pixels.to(self._runtime.device, non_blocking=True)) for image in inputs]
        proposals = [self._proposals(features, image) for features, image in zip(maps, inputs, strict=True)]
        if self._recipe.screens(self._runtime):
            candidates = [self._screened(*each) for each in zip(maps, proposals, inputs, strict=True)]
        else:
            candidates = [self.candidates(*each) for each in zip(self.head(maps, proposals), proposals, strict=True)]
        return [self._regions(*each) for each in zip(candidates, inputs, strict=True)]

    def candidates(self, features: Tensor, proposals: Tensor) -> Candidates:
        class_scores = self.predictor.probabilities(features)[:, :-1]
        refined = self.predictor.refine(features, proposals, class_scores.argmax(dim=1))
        return Candidates(features, class_scores, proposals, refined)

    def _proposals(self, features: Tensor, image: TwoStageInput) -> Tensor:
        if image.given_boxes is not None:
            return image.frame.to_resized(image.given_boxes.to(features.device))
        return self.proposer(features, image.frame.resized)[0]

    def _screened(self, features: Tensor, proposals: Tensor, image: TwoStageInput) -> Candidates:
        quarters = Quarters(self.head, [features], [proposals])
        is_exact = torch.zeros(len(proposals), dtype=torch.bool)

        def cut(boxes: Tensor, their_features: Tensor) -> float:
            return choose(self.candidates(their_features, proposals[boxes]), image.frame, self._recipe.selection).cut

        def log_scores(estimates: Tensor) -> Tensor:
            return torch.log(self.predictor.probabilities(estimates)[:, :-1].amax(dim=1) + 1e-30)

        def settle(boxes: Tensor, their_features: Tensor) -> bool:
            if not self._exact_head:
                return False
            are_tied = near_ties(self.candidates(their_features, proposals[boxes]), image.frame, self._recipe.selection)
            if len(tied := boxes[are_tied & ~is_exact[boxes]]):
                quarters.replace(tied, Quarters(self._exact_head, [features], [proposals[tied]]))
                is_exact[tied] = True
            return len(tied) > 0

        boxes, their_features = screen(quarters, log_scores, cut, settle)
        return self.candidates(their_features, proposals[boxes])

    def _regions(self, candidates: Candidates, image: TwoStageInput) -> Regions:
        regions = to_regions(candidates, image, self._recipe.selection)
        scores, attributes = self.predictor.attributes(regions.features)
        return replace(regions, attributes=attributes, attribute_scores=scores)
