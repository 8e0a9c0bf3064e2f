"""Features of photographs, by the recipe that a run was trained on. They are only ever held in memory."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import batched
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from featshard.captioner.run_folder import Run
from featshard.compute.resources import Resources, ran_out_of_memory
from featshard.compute.runtime import DeviceMemoryError, Runtime, memory_checked
from featshard.extract.extractor import Extractor, Prepared
from featshard.extract.images import NO_MEMORY, ImageError, decoded, read_image_file
from featshard.extract.producer import Photo
from featshard.extract.recipe import Existing, Recipe, recipe_of
from featshard.extract.settings import MovedWeights
from featshard.pipelines.captioning.inputs import Photograph
from featshard.pipelines.captioning.streams import in_streams
from featshard.pipelines.run_features import check_same_recipe, stored_versions
from featshard.store import ImageInfo, NotFoundError
from featshard.store.layout.catalog import content_digest
from featshard.store.layout.records import Arrays, is_finite
from featshard.store.layout.versions import Version
from featshard.store.threads import map_ahead

GPU_BATCH = 16


class Extracted(NamedTuple):
    info: ImageInfo
    groups: dict[str, Arrays]


class Failed(NamedTuple):
    name: str
    reason: str


def recipe_for(runs: Sequence[Run], moved: MovedWeights) -> Recipe:
    """Only for the groups that the runs read."""
    versions: dict[str, Version] = {}
    for run in runs:
        for version in stored_versions(run).values():
            check_same_recipe(run, version, versions.setdefault(version.group, version), "the other runs")
    recipe = recipe_of(Existing(runs[0].folder, list(versions.values())), moved)
    for producer in recipe.steps(recipe.versions):
        producer.before_loading()
    return recipe


class PhotoEncoder:
    def __init__(self, recipe: Recipe, resources: Resources) -> None:
        self._versions, self._runtime = recipe.versions, Runtime.choose(resources.device, resources.precision)
        with memory_checked():
            self._extractor = Extractor(recipe, self._runtime)

    def __call__(self, photos: Iterable[Photograph], count: int) -> list[Extracted | Failed]:
        """For about `count` photographs."""
        cores, size = torch.get_num_threads(), GPU_BATCH if self._runtime.on_gpu else 1
        ready = (
            map_ahead(self._prepare, photos, threads=cores, ahead=cores) if count > 1 else map(self._prepare, photos)
        )
        with self._runtime.settings(threads=cores):
            return in_streams(self._runtime, self._extract, batched(ready, size), count)

    def _prepare(self, photo: Photograph) -> tuple[ImageInfo, Prepared] | Failed:
        def of(image: Image.Image, data: bytes) -> tuple[ImageInfo, Prepared]:
            info = ImageInfo(photo.name, *image.size, None, content_digest(data))
            return info, self._extractor.prepare(Photo(image, content=info.digest), self._versions)

        try:
            if isinstance(photo.content, Image.Image):
                return of(photo.content, photo.content.tobytes())
            data = read_image_file(photo.content) if isinstance(photo.content, str) else photo.content
            with decoded(data) as image:
                return of(image, data)
        except ImageError as error:
            return Failed(photo.name, str(error))
        except (MemoryError, RuntimeError) as error:  # while resizing it
            if not ran_out_of_memory(error):
                raise
            return Failed(photo.name, NO_MEMORY)

    def _extract(self, batch: Sequence[tuple[ImageInfo, Prepared] | Failed]) -> list[Extracted | Failed]:
        try:
            with memory_checked():
                made = iter(self._extractor([each[1] for each in batch if not isinstance(each, Failed)]))
        except DeviceMemoryError:
            if len(batch) == 1:
                raise
        else:
            return [each if isinstance(each, Failed) else self._checked(each[0], next(made)) for each in batch]
        return [outcome for each in batch for outcome in self._extract([each])]

    def _checked(self, info: ImageInfo, groups: dict[str, Arrays]) -> Extracted | Failed:
        if not all(is_finite(array) for arrays in groups.values() for array in arrays.values()):
            return Failed(info.id, f"its features overflow in {self._runtime.precision}, or the weights are bad")
        return Extracted(info, {self._versions[group].id: arrays for group, arrays in groups.items()})


class HeldFeatures:
    """Extracted photographs, read as a store is."""

    def __init__(self, images: Mapping[str, Extracted]) -> None:
        self._images = images

    def image(self, image: str) -> ImageInfo:
        return self._images[image].info

    def get_many(self, images: Iterable[str], group: str) -> list[Arrays]:
        try:
            return [self._images[image].groups[group] for image in images]
        except KeyError:
            raise NotFoundError(f"{group} was not extracted.") from None

    def batch(self, images: Iterable[str], group: str) -> Arrays:
        """With a "count" of rows, which is only of use for regions."""
        records = self.get_many(images, group)
        batch: Arrays = {"count": np.array([len(next(iter(record.values()))) for record in records])}
        for field, first in records[0].items():
            rows = max(len(record[field]) for record in records)
            batch[field] = np.zeros((len(records), rows, *first.shape[1:]), first.dtype)
            for padded, record in zip(batch[field], records, strict=True):
                padded[: len(record[field])] = record[field]
        return batch
