"""Reads exactly the features that a run was trained on."""

from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from functools import cache, partial
from typing import Protocol, Self

import numpy as np
import torch
from torch import Tensor

from featshard.captioner.features import features_field, model_features
from featshard.captioner.run_folder import CONCEPT_DETECTOR, Run
from featshard.extract.concepts.detector import ConceptDetector
from featshard.extract.concepts.recipe import ConceptRecipe
from featshard.extract.grid_pooling import in_grid, pool_boxes
from featshard.store import FeatshardError, FeatureStore, ImageInfo, NotFoundError
from featshard.store.layout.records import Arrays
from featshard.store.layout.versions import Version, describe_differences
from featshard.store.presence import exists
from featshard.store.threads import map_ahead
from featshard.store.wording import examples

GRIDS_AT_ONCE = 4


def concept_recipe(run: Run) -> ConceptRecipe | None:
    """The run's own copy of its trained concept detector."""
    version, path = run.description.features.get("concepts"), run.folder / CONCEPT_DETECTOR
    if version is None or "inputs" not in version.recipe:
        return None
    if not exists(path) or (recipe := ConceptRecipe.read(path)).version().id != version.id:
        raise FeatshardError(f"{path} is missing, or is not the detector that the run was trained with.")
    return recipe


def stored_versions(run: Run) -> dict[str, Version]:
    """What a store must have for the run, by kind. Trained concepts need not be there: the run can make them."""
    versions = dict(run.description.features)
    if recipe := concept_recipe(run):
        del versions["concepts"]
        versions |= recipe.description.inputs
    return versions


def check_same_recipe(run: Run, wanted: Version, offered: Version, where: object) -> None:
    if offered.id != wanted.id:
        lines = describe_differences(wanted.recipe, offered.recipe, "in the run", "there")
        raise FeatshardError(f"{run.folder} was trained on other {wanted.group} than those of {where}:{lines}")


def require_images(store: FeatureStore, version: Version, ids: Sequence[str]) -> None:
    stored = set(store.ids(version.id))
    if missing := [image for image in ids if image not in stored]:
        raise FeatshardError(
            f"{store.location} has no {version.group} for {examples(missing)}. `featshard extract` adds them."
        )


class FeatureSource(Protocol):
    """A store, or features that are held in memory."""

    def image(self, image: str) -> ImageInfo: ...

    def get_many(self, images: Iterable[str], group: str) -> list[Arrays]: ...

    def batch(self, images: Iterable[str], group: str) -> Arrays: ...


class RunFeatures:
    def __init__(self, run: Run, source: FeatureSource | None = None) -> None:
        self.run, self._needed = run, stored_versions(run)
        self._detector = cache(partial(_own_detector, run))
        if source is not None:
            self.source = self._checked(source)

    def reading(self, source: FeatureSource) -> Self:
        """A copy for this source, which shares the concept detector once that is loaded."""
        other = copy(self)
        other.source = self._checked(source)
        return other

    def _checked(self, source: FeatureSource) -> FeatureSource:
        if isinstance(source, FeatureStore):
            for version in self._needed.values():
                try:
                    source.version(version.id)
                except NotFoundError:
                    check_same_recipe(self.run, version, source.version(version.group), source.location)
        return source

    def batches(self, ids: Sequence[str]) -> dict[str, Arrays]:
        model = self.run.description.model
        batches = {kind: self._batch(ids, kind) for kind in model.groups if kind != "grid" or "grid" in model.reads}
        if "regions" in batches and not (rows := features_field(self._needed["regions"])).is_variable:
            batches["regions"]["count"] = np.full(len(ids), rows.shape[0])
        if "grid_at_boxes" in model.reads:
            batches["regions"]["grid_at_boxes"] = self._grid_at_boxes(ids, batches["regions"]["boxes"])
        return batches

    def tensors(self, ids: Sequence[str], device: torch.device) -> dict[str, Tensor]:
        return model_features(self.batches(ids), self.run.description.inputs, device) if ids else {}

    def prefetched(self, batches: Iterable[list[str]], device: torch.device) -> Iterator[dict[str, Tensor]]:
        threads = 2 if device.type == "cuda" else 1
        return map_ahead(lambda ids: self.tensors(ids, device), batches, threads=threads, ahead=2)

    def _grid_at_boxes(self, ids: Sequence[str], boxes: np.ndarray) -> np.ndarray:
        """A few images at a time, since a batch of grids is far larger than the processor's cache."""
        version = self._needed["grid"]
        pooled = torch.empty((*boxes.shape[:2], features_field(version).shape[-1]), dtype=torch.float16)
        for start in range(0, len(ids), GRIDS_AT_ONCE):
            for row, grid in enumerate(self.source.get_many(ids[start : start + GRIDS_AT_ONCE], version.id), start):
                info, cells = self.source.image(ids[row]), torch.from_numpy(grid["features"]).float()
                pooled[row] = pool_boxes(cells, in_grid(version, boxes[row], (info.width, info.height)))
        return pooled.numpy()

    def _batch(self, ids: Sequence[str], kind: str) -> Arrays:
        try:
            return self.source.batch(ids, self.run.description.features[kind].id)
        except NotFoundError:
            if kind in self._needed:
                raise
        made = [self._concepts_of(image) for image in ids]
        return {field: np.stack([each[field] for each in made]) for field in ("words", "scores")}

    def _concepts_of(self, image: str) -> Arrays:
        (recipe, detector), info = self._detector(), self.source.image(image)
        inputs = {kind: self.source.get_many([image], each.id)[0] for kind, each in recipe.description.inputs.items()}
        return detector(inputs, info.digest, (info.width, info.height))


def require_features(run: Run, store: FeatureStore, ids: Sequence[str]) -> None:
    RunFeatures(run, store)  # which names the differences of another recipe
    for version in stored_versions(run).values():
        require_images(store, version, ids)


def _own_detector(run: Run) -> tuple[ConceptRecipe, ConceptDetector]:
    recipe = ConceptRecipe.read(run.folder / CONCEPT_DETECTOR)
    return recipe, ConceptDetector(recipe)
