"""Captions a job's images, in this process or in a Ray worker."""

import os
import socket
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, islice

import torch

from featshard.captioner.caption_files import Caption
from featshard.captioner.run_folder import Run
from featshard.captioner.search_settings import SearchSettings
from featshard.compute.allocator import keep_freed_memory
from featshard.compute.resources import Resources
from featshard.compute.runtime import memory_checked
from featshard.extract.recipe import Recipe
from featshard.pipelines.captioning.inputs import Photograph
from featshard.pipelines.captioning.loaded import LoadedCaptioner
from featshard.pipelines.captioning.sources import Item
from featshard.pipelines.captioning.streams import in_streams
from featshard.pipelines.execution.tasks import Finished, Task
from featshard.pipelines.extraction.scanning import printable
from featshard.store import FeatshardError, FeatureStore

LARGE_JOB = 100  # images


@dataclass(frozen=True)
class CaptionJob:
    runs: Sequence[Run]
    store: FeatureStore | None  # without one, the items are photographs
    recipe: Recipe  # for those
    settings: SearchSettings
    resources: Resources
    images: int
    samples: Sequence[str] = ()  # a few of the photographs that the driver can read

    def worker(self, cores: int | None) -> "CaptionWorker":
        if self.samples and not any(os.access(path, os.R_OK) for path in self.samples):
            raise FeatshardError(
                f"The worker on {socket.gethostname()} cannot read {printable(self.samples[0])}. Every node needs the "
                "images at the same paths as this one, on a shared file system."
            )
        if is_large := self.images >= LARGE_JOB:
            keep_freed_memory()
        return CaptionWorker(self.captioner(tabulate=is_large), cores or torch.get_num_threads())

    def captioner(self, *, tabulate: bool = False) -> LoadedCaptioner:
        return LoadedCaptioner(
            self.runs, lambda: self.recipe, self.resources, self.settings, self.store, tabulate=tabulate
        )


class CaptionWorker:
    """Its output has, for each item, a caption or the reason why there is none."""

    def __init__(self, captioner: LoadedCaptioner, cores: int) -> None:
        self._captioner, self._cores = captioner, cores
        self._batch_size = captioner.ensemble.batch_size(captioner.search)

    def prepare(self) -> None:
        if self._captioner.store is None:
            _ = self._captioner.encoder

    def run(self, task: Task[Item]) -> Finished:
        store = self._captioner.store
        with self._captioner.ensemble.runtime.settings(threads=self._cores), memory_checked():
            outcomes = self._of_photographs(task) if store is None else self._of_store(task, store)
        return Finished(len(outcomes), outcomes)

    def _of_store(self, task: Task[Item], store: FeatureStore) -> Sequence[Caption | str]:
        ensemble, size = self._captioner.ensemble, self._batch_size

        def caption_batch(batch: Sequence[int]) -> list[Caption]:
            for index in batch:
                task.start(index)
            captions = ensemble.caption(store, [task.items[index].id for index in batch], self._captioner.search)
            for index in batch:
                task.finish(index)
            return captions

        batches = batched(task.indexes_in_time(), size)
        return in_streams(ensemble.runtime, caption_batch, batches, -(-len(task.items) // size))

    def _of_photographs(self, task: Task[Item]) -> Sequence[Caption | str]:
        def started() -> Iterator[Photograph]:
            for index in task.indexes_in_time():
                task.start(index)
                yield Photograph(task.items[index].id, task.items[index].path)

        self.prepare()
        photos, outcomes = started(), list[Caption | str]()
        while batch := self._captioner.caption_photographs(
            islice(photos, self._batch_size), len(task.items) - len(outcomes), self._captioner.search
        ):
            for outcome in batch:
                task.finish(len(outcomes))
                outcomes.append(outcome if isinstance(outcome, Caption) else outcome.reason)
        return outcomes
