"""The one routine that makes shards, in this process or in a Ray worker."""

import threading
from contextlib import closing
from itertools import islice
from typing import NamedTuple

import torch

from featshard.compute.allocator import release_freed_memory
from featshard.compute.resources import ran_out_of_memory
from featshard.compute.runtime import DeviceMemoryError, Runtime, memory_checked
from featshard.extract.extractor import Extractor, Prepared
from featshard.extract.images import NO_MEMORY, ImageError, decoded, read_image_file
from featshard.extract.producer import Photo
from featshard.pipelines.execution.tasks import Finished, Task
from featshard.pipelines.extraction.planning import Size, WorkItem
from featshard.pipelines.extraction.shard_job import ShardJob, ShardOutput
from featshard.store.layout import records
from featshard.store.layout.catalog import content_digest
from featshard.store.layout.records import Arrays, Record
from featshard.store.layout.shards import ShardWriter
from featshard.store.threads import map_ahead

CPU_BATCH = 1  # more would leave the cache
GPU_BATCH = 32
GPU_BATCHES_IN_HAND = 4  # one is on the GPU while the others' records are encoded


class _Decoded(NamedTuple):
    position: int
    prepared: Prepared | str  # or the reason why there is none


class _Computed(NamedTuple):
    position: int
    outcome: Size | str
    records: dict[str, Record]


class ShardWorker:
    """Decoding, the networks and writing overlap."""

    def __init__(self, job: ShardJob, cores: int | None) -> None:
        self._job = job
        self._cores = cores or torch.get_num_threads()
        self._runtime = Runtime.choose(job.device, job.precision)
        self._extractor: Extractor | None = None
        self._loading = threading.Lock()
        self._batch_size = GPU_BATCH if self._runtime.on_gpu else CPU_BATCH

    def prepare(self) -> None:
        self._loaded()

    def run(self, task: Task[WorkItem]) -> Finished:
        streams = self._runtime.streams(self._cores, len(task.items))
        in_hand = GPU_BATCHES_IN_HAND if self._runtime.on_gpu else streams
        writers = {group: self._writer(group) for group in self._job.recipe.versions}
        outcomes: list[Size | str] = []
        images = map_ahead(
            lambda position: self._decode(task, position),
            task.indexes_in_time(),
            threads=self._cores,
            ahead=in_hand * self._batch_size,
        )
        batches = map_ahead(
            lambda batch: self._compute(task, batch),
            iter(lambda: list(islice(images, self._batch_size)), []),  # the size may shrink on the way
            threads=in_hand,
            ahead=in_hand,
        )
        with self._runtime.settings(threads=self._cores // streams), closing(images), closing(batches):
            for batch in batches:
                for position, outcome, by_group in batch:
                    for group, record in by_group.items():
                        writers[group].add(record)
                    outcomes.append(outcome)
                    task.finish(position)
        return Finished(
            len(outcomes), ShardOutput([writer.seal() for writer in writers.values() if len(writer)], outcomes)
        )

    def _writer(self, group: str) -> ShardWriter:
        recipe, runtime = self._job.recipe, self._runtime
        precision = recipe.precision(group, runtime)
        return ShardWriter(self._job.scratch, recipe.versions[group], device=runtime.device.type, precision=precision)

    def _loaded(self) -> Extractor:
        with self._loading, memory_checked():
            if self._extractor is None:
                self._extractor = Extractor(self._job.recipe, self._runtime)
                release_freed_memory()
            return self._extractor

    def _decode(self, task: Task[WorkItem], position: int) -> _Decoded:
        task.start(position)
        item = task.items[position]
        try:
            data = read_image_file(item.path)
            if content_digest(data) != item.content:
                raise ImageError("the file changed while the job ran")
            with decoded(data) as image:
                return _Decoded(position, self._loaded().prepare(Photo(image, item.boxes, item.content), item.groups))
        except ImageError as error:
            return _Decoded(position, str(error))
        except (MemoryError, RuntimeError) as error:  # while resizing it
            if not ran_out_of_memory(error):
                raise
            return _Decoded(position, NO_MEMORY)

    def _compute(self, task: Task[WorkItem], batch: list[_Decoded]) -> list[_Computed]:
        features = iter(self._features([prepared for _, prepared in batch if not isinstance(prepared, str)]))
        return [
            _Computed(position, prepared, {})
            if isinstance(prepared, str)
            else self._encode(position, task.items[position], prepared.size, next(features))
            for position, prepared in batch
        ]

    def _features(self, batch: list[Prepared]) -> list[dict[str, Arrays]]:
        """Halves the batch, for good, whenever the GPU runs out of memory."""
        features: list[dict[str, Arrays]] = []
        while part := batch[len(features) : len(features) + self._batch_size]:
            try:
                with memory_checked():
                    features += self._loaded()(part)
            except DeviceMemoryError:
                if len(part) == 1:
                    raise
                self._batch_size = min(self._batch_size, len(part) // 2)
        return features

    def _encode(self, position: int, item: WorkItem, size: Size, features: dict[str, Arrays]) -> _Computed:
        if not all(records.is_finite(array) for group in item.groups for array in features[group].values()):
            return _Computed(
                position, f"its features overflow in {self._runtime.precision}, or the weights are bad", {}
            )
        versions = self._job.recipe.versions
        encoded = {
            group: records.encode(item.key(versions[group]), versions[group].fields, features[group])
            for group in item.groups
        }
        return _Computed(position, size, encoded)
