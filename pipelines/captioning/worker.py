"""Captions stored images, in this process or in a Ray worker."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

import torch
from xxhash import xxh3_64_intdigest

from featshard.captioner.caption_files import Alternative, Caption
from featshard.captioner.decoding.search import END, search
from featshard.captioner.decoding.steppers import Decoder, EnsembleStepper, ModelStepper
from featshard.captioner.run_folder import Run
from featshard.captioner.runtime import captioner_runtime
from featshard.captioner.search_settings import SearchSettings
from featshard.captioner.training.checkpoint import load_weights
from featshard.compute.allocator import keep_freed_memory
from featshard.compute.initialisation import WithoutInitialisation
from featshard.compute.resources import Resources
from featshard.compute.runtime import memory_checked
from featshard.pipelines.execution.tasks import Finished, Task
from featshard.pipelines.run_features import RunFeatures
from featshard.store import FeatureStore
from featshard.store.threads import batched, map_ahead

CPU_ROWS, GPU_ROWS = 150, 1500  # beams or samples in a batch
LARGE_JOB = 100  # images


@dataclass(frozen=True)
class CaptionJob:
    runs: Sequence[Run]
    store: FeatureStore
    settings: SearchSettings
    resources: Resources
    images: int

    def worker(self, cores: int | None) -> "CaptionWorker":
        with memory_checked():
            return CaptionWorker(self, cores or torch.get_num_threads())


class CaptionWorker:
    def __init__(self, job: CaptionJob, cores: int) -> None:
        self._settings, self._cores = job.settings, cores
        self._runtime = captioner_runtime(job.resources)
        self.features = [RunFeatures(run, job.store) for run in job.runs]
        if is_large := job.images >= LARGE_JOB:
            keep_freed_memory()
        self.decoders = [self._load(run, tabulate=is_large) for run in job.runs]
        self._vocabulary = job.runs[0].vocabulary()

    def prepare(self) -> None:
        """The models are loaded already."""

    def run(self, task: Task[str]) -> Finished:
        per_image = self._settings.beam if self._settings.nucleus is None else self._settings.n_best
        size = max(1, (GPU_ROWS if self._runtime.on_gpu else CPU_ROWS) // per_image)
        streams = self._runtime.streams(self._cores, -(-len(task.items) // size))

        def caption_batch(batch: list[int]) -> list[Caption]:
            for index in batch:
                task.start(index)
            captions = self.caption([task.items[index] for index in batch])
            for index in batch:
                task.finish(index)
            return captions

        batches = batched(task.indexes_in_time(), lambda: size)
        results = map_ahead(caption_batch, batches, threads=streams, ahead=streams)
        with self._runtime.settings(threads=self._cores // streams), closing(results), memory_checked():
            captions = [caption for batch in results for caption in batch]
        return Finished(len(captions), captions)

    def caption(self, ids: Sequence[str]) -> list[Caption]:
        members = zip(self.decoders, self.features, strict=True)
        steps = [ModelStepper(decoder, each.tensors(ids, self._runtime.device)) for decoder, each in members]
        seeds = [xxh3_64_intdigest(self.features[0].store.image(image).digest, self._settings.seed) for image in ids]
        found = search(EnsembleStepper(steps), self._settings, seeds)
        captions = []
        for image, rows, scores in zip(ids, found.tokens.tolist(), found.scores.tolist(), strict=True):
            best, *others = (
                Alternative(self._vocabulary.decode(tokens), round(score, 4))
                for tokens, score in zip(rows, scores, strict=True)
                if END in tokens and score > -torch.inf
            )
            is_cut = rows[0].index(END) == self._settings.max_words
            captions.append(Caption(image, best.caption, best.score, is_cut, others))
        return captions

    def _load(self, run: Run, *, tabulate: bool) -> Decoder:
        with WithoutInitialisation():
            model = run.description.model.build(run.description.inputs)
        load_weights(run.weights(), model)
        return Decoder(model.to(self._runtime.device), self._runtime.dtype, tabulate=tabulate)
