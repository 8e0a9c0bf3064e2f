"""Images in, arrays out: a recipe's networks, loaded once."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from featshard.compute.runtime import Runtime
from featshard.extract.backbones.timm_loading import load_backbone
from featshard.extract.concepts.detector import ConceptDetector
from featshard.extract.detectors.detection import Photo
from featshard.extract.recipe import BACKBONE_GROUPS, CONCEPTS_KEPT, DETECTOR_GROUPS, Recipe
from featshard.store.layout.records import Arrays


class Prepared(NamedTuple):
    """An image as the networks take it. A network that it does not need has None."""

    size: tuple[int, int]
    for_backbone: NDArray[np.uint8] | None
    for_detector: Any
    content: bytes | None  # for the trained concept detector, which knows its training images by it


class Extractor:
    """Several threads may use it at once."""

    def __init__(self, recipe: Recipe, runtime: Runtime) -> None:
        self._recipe, self._runtime = recipe, runtime
        with torch.no_grad(), torch.random.fork_rng(devices=[]):  # building a model draws random numbers
            self._detector = recipe.detector.load(runtime) if recipe.detector else None
            self._backbone = load_backbone(recipe.backbone, runtime) if recipe.backbone else None
        self._concepts = ConceptDetector(recipe.concepts) if recipe.concepts else None

    def prepare(self, photo: Photo, content: bytes, groups: Collection[str]) -> Prepared:
        needed = self._recipe.made_from(groups)
        return Prepared(
            photo.image.size,
            photo.square() if BACKBONE_GROUPS & needed else None,
            self._detector.prepare(photo) if self._detector and DETECTOR_GROUPS & needed else None,
            content if "concepts" in groups else None,
        )

    @torch.inference_mode()
    def __call__(self, batch: Sequence[Prepared]) -> list[dict[str, Arrays]]:
        """For each image, the arrays of each group."""
        results: list[dict[str, Arrays]] = [{} for _ in batch]
        squares = {index: each.for_backbone for index, each in enumerate(batch) if each.for_backbone is not None}
        if self._backbone and squares:
            grids = self._backbone(self._runtime.upload(list(squares.values())))
            means = grids.float().mean(dim=(1, 2))
            for index, grid, mean in zip(squares, grids.half().cpu().numpy(), means.half().cpu().numpy(), strict=True):
                results[index] |= {"grid": {"features": grid}, "global": {"features": mean}}
        inputs = {index: each.for_detector for index, each in enumerate(batch) if each.for_detector is not None}
        if self._detector and inputs:
            for index, regions in zip(inputs, self._detector(list(inputs.values())), strict=True):
                results[index] |= {"regions": regions.arrays(), "concepts": regions.concepts(CONCEPTS_KEPT)}
        for each, result in zip(batch, results, strict=True):
            if self._concepts and each.content:
                result["concepts"] = self._concepts(result, each.content, each.size)
        return results
