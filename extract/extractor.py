"""Images in, arrays out: a recipe's networks, loaded once."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from featshard.extract.backbone import load_backbone
from featshard.extract.detection import Photo
from featshard.extract.recipe import BACKBONE_GROUPS, CONCEPTS_KEPT, DETECTOR_GROUPS, Recipe
from featshard.extract.runtime import Runtime
from featshard.store.records import Arrays


class Prepared(NamedTuple):
    """An image as the networks take it. A network that it does not need has None."""

    size: tuple[int, int]
    for_backbone: NDArray[np.uint8] | None
    for_detector: Any


class Extractor:
    """Several threads may use it at once."""

    def __init__(self, recipe: Recipe, runtime: Runtime) -> None:
        self._runtime = runtime
        with torch.no_grad(), torch.random.fork_rng(devices=[]):  # building a model draws random numbers
            self._detector = recipe.detector.load(runtime) if recipe.detector else None
            self._backbone = load_backbone(recipe.backbone, runtime) if recipe.backbone else None

    def prepare(self, photo: Photo, groups: Collection[str]) -> Prepared:
        return Prepared(
            photo.image.size,
            photo.square() if BACKBONE_GROUPS.intersection(groups) else None,
            self._detector.prepare(photo) if self._detector and DETECTOR_GROUPS.intersection(groups) else None,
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
        return results
