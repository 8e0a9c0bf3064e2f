"""Pools each box from the grid, and finds the object and the attribute whose texts it resembles most."""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from featshard.compute.runtime import Runtime
from featshard.extract.backbones.siglip_network import Head
from featshard.extract.detectors.detector import CONCEPTS_KEPT
from featshard.extract.grid_pooling import in_unit_square, pool_boxes
from featshard.extract.naming import words
from featshard.extract.naming.spec import Embeddings, Naming
from featshard.extract.producer import Made, Photo
from featshard.store.layout.records import Arrays

NamingInput = tuple[tuple[int, int], NDArray[Any] | None]  # the picture's size, and its given boxes


class NamingNetwork:
    def __init__(self, naming: Naming, embeddings: Embeddings, runtime: Runtime) -> None:
        self._rules, self._runtime = naming.spec.rules, runtime
        self._head = Head(naming.encoder.vision_weights(runtime))
        self._objects, self._attributes, self._people = (torch.tensor(each) for each in embeddings)
        ids = {word.casefold(): number for number, word in enumerate(naming.spec.objects)}
        classes = naming.detector.version("regions").names["labels"] if naming.detector else []
        self._object_of_class = torch.tensor([ids.get(name.casefold(), -1) for name in classes])
        self._is_person_class, self._is_person_object = (
            torch.tensor([words.is_person(name, self._rules.person_words) for name in names])
            for names in (classes, naming.spec.objects)
        )

    def prepare(self, photo: Photo) -> NamingInput:
        return photo.image.size, photo.given_boxes

    def __call__(self, inputs: Sequence[NamingInput], needed: Sequence[Sequence[Made]]) -> list[Made]:
        grids = self._runtime.upload([made[1]["grid"]["features"] for made in needed]).float()
        # The rest is many tiny steps, which a GPU is slow at.
        cells = functional.normalize(self._head.each_alone(grids.flatten(1, 2)), dim=-1).view(grids.shape).cpu()
        return [self._name(*each, *made) for each, made in zip(zip(inputs, cells, strict=True), needed, strict=True)]

    def _name(
        self, image: NamingInput, cells: Tensor, pooled: Made, encoded: Made, detected: Made | None = None
    ) -> Made:
        size, given = image
        boxes = detected["regions"]["boxes"] if detected else given
        assert boxes is not None
        corners, rules = in_unit_square(boxes, size), self._rules
        vectors = functional.normalize(pool_boxes(cells, corners), dim=1)
        cosines = vectors @ self._objects.T
        chances, trust = self._chances(cosines, rules.no_object), torch.ones(len(boxes))
        is_person = (vectors @ self._people.T).amax(dim=1) >= cosines.amax(dim=1).clamp(
            min=rules.no_object
        ) - rules.person_margin
        if detected:
            classes, trust = (torch.from_numpy(detected["regions"][field]) for field in ("labels", "label_scores"))
            chances = self._with_detections(chances, classes, trust)
            is_person |= self._is_person_class[classes]
        scores, labels = chances.max(dim=1)
        is_person |= self._is_person_object[labels]
        attribute_scores, attributes = self._chances(vectors @ self._attributes.T, rules.no_attribute).max(dim=1)
        regions = {
            "features": pool_boxes(torch.from_numpy(pooled["grid"]["features"]).float(), corners).half(),
            "labels": labels.int(),
            "label_scores": scores,
            "attributes": attributes.masked_fill(is_person, len(self._attributes)).int(),
            "attribute_scores": attribute_scores.masked_fill(is_person, 0),
            "detection_scores": trust,
        }
        arrays = {field: tensor.numpy() for field, tensor in regions.items()} | {"boxes": boxes}
        return {"regions": arrays, "concepts": self._concepts(chances, encoded["global"]["features"])}

    def _chances(self, cosines: Tensor, none_of_these: float) -> Tensor:
        return (functional.pad(cosines, (0, 1), value=none_of_these) * self._rules.sharpness).softmax(dim=1)[:, :-1]

    def _with_detections(self, chances: Tensor, classes: Tensor, scores: Tensor) -> Tensor:
        """A confident detection keeps its class and score. Otherwise the text shares what the detector leaves."""
        objects, rules = self._object_of_class[classes], self._rules
        shares = torch.where(scores >= rules.confident_detection, 0, (1 - scores) * rules.weak_detection_trust)
        is_known = objects >= 0
        chances = chances * shares.where(is_known, 1)[:, None]
        return chances.scatter_add(1, objects.clamp(min=0)[:, None], (scores * is_known)[:, None])

    def _concepts(self, chances: Tensor, whole: NDArray[Any]) -> Arrays:
        """A word's best chance in any region or in the whole picture. Regions overlap, so a noisy-OR would count
        the same evidence many times."""
        cosines = functional.normalize(torch.from_numpy(whole).float()[None], dim=1) @ self._objects.T
        best = torch.cat([chances, self._chances(cosines, self._rules.no_object)]).amax(dim=0)
        scores, ids = (each[:CONCEPTS_KEPT] for each in best.sort(descending=True, stable=True))
        return {"words": ids.int().numpy(), "scores": scores.numpy()}
