"""Applies a trained detector to stored, or freshly made, features."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec
import numpy as np
import safetensors.torch
import torch
from torch import Tensor
from torch.nn import functional

from featshard.extract.concepts.calibration import calibrate
from featshard.extract.concepts.noisy_or import evidence, instances
from featshard.extract.concepts.recipe import ADJECTIVE, KEPT, NOUN, NOUNS_KEPT, ConceptRecipe, Description
from featshard.extract.grid_pooling import in_grid, pool_boxes
from featshard.extract.producer import Made, Photo
from featshard.store.layout.records import Arrays

CPU = torch.device("cpu")
UNSEEN = -1  # the last head


def save_detector(
    path: Path, description: Description, tensors: Mapping[str, Tensor], folds: Mapping[bytes, int]
) -> ConceptRecipe:
    images = {
        "learned_from": torch.frombuffer(bytearray(b"".join(folds)), dtype=torch.uint8),
        "folds": torch.tensor(list(folds.values()), dtype=torch.uint8),
    }
    metadata = {"description": msgspec.json.encode(description).decode()}
    path.write_bytes(safetensors.torch.save({**tensors, **images}, metadata))
    return ConceptRecipe.read(path)


class ConceptDetector:
    """A training image is scored by the head that never saw it, wherever it turns up again. Otherwise
    a captioner would train on concepts that are too good, and learn to trust them too far."""

    def __init__(self, recipe: ConceptRecipe) -> None:
        tensors = safetensors.torch.load_file(recipe.file.here())
        self._weight, self._bias, self._calibration = tensors["weight"].float(), tensors["bias"], tensors["calibration"]
        self._folds = recipe.learned_from()
        self._description = recipe.description
        parts = np.array(recipe.description.parts_of_speech)
        self._nouns, self._adjectives = (torch.from_numpy(np.flatnonzero(parts == each)) for each in (NOUN, ADJECTIVE))

    def __call__(self, inputs: Mapping[str, Arrays], content: bytes, size: tuple[int, int]) -> Arrays:
        """One image's concepts, from the arrays of the groups that the detector reads."""
        scores, logits = self.scores(inputs[self._description.source], content)
        priority = scores.clone()
        priority[self._nouns[scores[self._nouns].argsort(descending=True, stable=True)[:NOUNS_KEPT]]] += 1
        kept = priority.argsort(descending=True, stable=True)[:KEPT]
        kept = kept[scores[kept].argsort(descending=True, stable=True)]
        concepts = {"words": kept.int().numpy(), "scores": scores[kept].numpy()}
        if self._description.finds_attributes:
            concepts |= self._attributes(logits, inputs, size)
        return concepts

    def scores(self, source: Arrays, content: bytes) -> tuple[Tensor, Tensor]:
        """Every word's calibrated score, and its logit in each region or cell."""
        head = self._folds.get(content, UNSEEN)
        batch = {"features": source["features"][None], "count": np.array([len(source["features"])])}
        features, exists = instances(batch, CPU)
        logits = functional.linear(features, self._weight[head], self._bias[head])
        return calibrate(evidence(logits, exists), self._calibration[head])[0], logits[0]

    def _attributes(self, logits: Tensor, inputs: Mapping[str, Arrays], size: tuple[int, int]) -> Arrays:
        boxes, chances = inputs["regions"]["boxes"], logits[:, self._adjectives].sigmoid()
        if self._description.source == "grid":
            blocks = chances.unflatten(0, (-(-len(inputs["grid"]["features"]) // 2), -1))
            chances = pool_boxes(blocks, in_grid(self._description.inputs["grid"], boxes, size))
        scores, best = chances.max(dim=1)
        return {"attributes": self._adjectives[best].int().numpy(), "attribute_scores": scores.numpy(), "boxes": boxes}


class ConceptNetwork:
    """The detector as a step of an extraction."""

    def __init__(self, recipe: ConceptRecipe) -> None:
        self._detector, self._kinds = ConceptDetector(recipe), list(recipe.description.inputs)

    def prepare(self, photo: Photo) -> tuple[bytes, tuple[int, int]]:
        return photo.content, photo.image.size

    def __call__(self, inputs: Sequence[tuple[bytes, tuple[int, int]]], needed: Sequence[Sequence[Made]]) -> list[Made]:
        groups = ({kind: made[kind] for kind, made in zip(self._kinds, each, strict=True)} for each in needed)
        return [{"concepts": self._detector(arrays, *image)} for image, arrays in zip(inputs, groups, strict=True)]
