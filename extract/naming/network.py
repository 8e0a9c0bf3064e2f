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
        self._attributes = functional.normalize(self._attributes, dim=1)
        self._object_count, self._attribute_count = len(naming.spec.objects), len(naming.spec.attributes)
        # All cells lean towards what an empty token gives, and so would favour a few words everywhere.
        empty = self._head.each_alone(torch.zeros(1, self._objects.shape[1], device=runtime.device)).cpu()
        self._common = functional.normalize(empty, dim=1)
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
        corners = in_unit_square(boxes, size)
        vectors = functional.normalize(pool_boxes(cells, corners), dim=1)
        sides = (corners[:, 2:] - corners[:, :2]) * torch.tensor([cells.shape[1], cells.shape[0]])
        resolved = (sides / self._rules.least_cells).clamp(max=1).prod(dim=1, keepdim=True)
        chances, detection_scores = self._object_chances(vectors) * resolved, torch.ones(len(boxes))
        labels, is_person = chances.argmax(dim=1), self._may_be_person(vectors)
        if detected:
            classes, detection_scores = (torch.tensor(detected["regions"][each]) for each in ("labels", "label_scores"))
            labels, chances = self._with_detections(chances, classes, detection_scores)
            is_person |= self._is_person_class[classes]
        is_person |= self._is_person_object[labels]
        attribute_scores, attributes = (self._attribute_chances(vectors, labels) * resolved).max(dim=1)
        regions = {
            "features": pool_boxes(torch.from_numpy(pooled["grid"]["features"]).float(), corners).half(),
            "labels": labels.int(),
            "label_scores": chances.gather(1, labels[:, None])[:, 0],
            "attributes": attributes.masked_fill(is_person, self._attribute_count).int(),
            "attribute_scores": attribute_scores.masked_fill(is_person, 0),
            "detection_scores": detection_scores,
        }
        arrays = {field: tensor.numpy() for field, tensor in regions.items()} | {"boxes": boxes}
        return {"regions": arrays, "concepts": self._concepts(chances, encoded["global"]["features"])}

    def _object_chances(self, vectors: Tensor) -> Tensor:
        rules, (listed, rivals) = self._rules, (vectors @ self._objects.T).tensor_split([self._object_count], dim=1)
        none = functional.pad(rivals - rules.rival_margin, (0, 1), value=rules.no_object).amax(dim=1, keepdim=True)
        return (torch.cat([listed, none], dim=1) * rules.object_sharpness).softmax(dim=1)[:, :-1]

    def _attribute_chances(self, vectors: Tensor, labels: Tensor) -> Tensor:
        evidence = vectors - vectors @ self._common.T * self._common - self._rules.association * self._objects[labels]
        chances = (evidence @ self._attributes.T * self._rules.attribute_sharpness).softmax(dim=1)
        return chances[:, : self._attribute_count]

    def _may_be_person(self, vectors: Tensor) -> Tensor:
        """Whatever the list calls people, and in whatever language."""
        needed = (vectors @ self._objects.T).amax(dim=1) - self._rules.person_margin
        return (vectors @ self._people.T).amax(dim=1) >= needed.clamp(*self._rules.person_cosines)

    def _with_detections(self, chances: Tensor, classes: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Labels and chances. A confident detection keeps its class, if that is among the objects."""
        objects, rules = self._object_of_class[classes, None], self._rules
        is_listed = objects >= 0

        def mixed(weights: Tensor) -> Tensor:
            of_text = chances * ((1 - weights) * rules.text_share).where(is_listed, 1)
            return of_text.scatter_add(1, objects.clamp(min=0), weights * is_listed)

        votes = mixed(scores.where(scores < rules.confident_detection, 1)[:, None])
        return votes.argmax(dim=1), mixed(scores[:, None] ** rules.detection_power)

    def _concepts(self, chances: Tensor, whole: NDArray[Any]) -> Arrays:
        """A word's best chance in any region or in the whole picture. Regions overlap, so a noisy-OR would count
        the same evidence many times."""
        of_whole = self._object_chances(functional.normalize(torch.from_numpy(whole).float()[None], dim=1))
        best = torch.cat([chances, of_whole]).amax(dim=0)
        scores, ids = (each[:CONCEPTS_KEPT] for each in best.sort(descending=True, stable=True))
        return {"words": ids.int().numpy(), "scores": scores.numpy()}
