"""Images in, arrays out: a recipe's networks, loaded once."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch

from featshard.compute import gpu
from featshard.compute.runtime import Runtime
from featshard.extract.producer import Made, Photo, Producer
from featshard.extract.recipe import Recipe
from featshard.store.layout.records import Arrays


class Prepared(NamedTuple):
    size: tuple[int, int]
    groups: Collection[str]
    inputs: dict[Producer, Any]  # of the networks that those groups need


class Extractor:
    """Several threads may use it at once."""

    def __init__(self, recipe: Recipe, runtime: Runtime) -> None:
        self._recipe, self._on_gpu = recipe, runtime.on_gpu
        with torch.no_grad(), torch.random.fork_rng(devices=[]):  # building a model draws random numbers
            self._networks = {producer: producer.load(runtime) for producer in recipe.steps(recipe.versions)}

    def prepare(self, photo: Photo, groups: Collection[str]) -> Prepared:
        inputs = {producer: self._networks[producer].prepare(photo) for producer in self._recipe.steps(groups)}
        return Prepared(photo.image.size, groups, inputs)

    def __call__(self, batch: Sequence[Prepared]) -> list[dict[str, Arrays]]:
        """For each image, the arrays of each of its groups."""
        return gpu.on_gpu_thread(lambda: self._extract(batch)) if self._on_gpu else self._extract(batch)

    @torch.inference_mode()
    def _extract(self, batch: Sequence[Prepared]) -> list[dict[str, Arrays]]:
        made: list[dict[Producer, Made]] = [{} for _ in batch]
        for producer, network in self._networks.items():
            if rows := [row for row, each in enumerate(batch) if producer in each.inputs]:
                needed = [[made[row][need] for need in producer.needs] for row in rows]
                for row, output in zip(
                    rows, network([batch[row].inputs[producer] for row in rows], needed), strict=True
                ):
                    made[row][producer] = output
        producers, versions = self._recipe.producers, self._recipe.versions
        return [
            {group: outputs[producers[group]][versions[group].kind] for group in each.groups}
            for each, outputs in zip(batch, made, strict=True)
        ]
