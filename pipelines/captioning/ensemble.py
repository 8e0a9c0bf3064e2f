"""One run's trained model, or several runs' together: features in, captions out."""

from collections.abc import Sequence
from pathlib import Path

import torch
from xxhash import xxh3_64_intdigest

from featshard.captioner.caption_files import Alternative, Caption
from featshard.captioner.decoding.search import END, search
from featshard.captioner.decoding.steppers import Decoder, EnsembleStepper, ModelStepper
from featshard.captioner.explanation import Explanation
from featshard.captioner.run_folder import Run
from featshard.captioner.runtime import captioner_runtime
from featshard.captioner.search_settings import SearchSettings
from featshard.captioner.training.checkpoint import load_model
from featshard.compute.resources import Resources
from featshard.compute.runtime import memory_checked
from featshard.pipelines.captioning.attention import explain
from featshard.pipelines.run_features import FeatureSource, RunFeatures
from featshard.store import FeatshardError

CPU_ROWS, GPU_ROWS = 150, 1500  # beams or samples in a batch


def open_runs(folders: Sequence[Path]) -> list[Run]:
    if not (runs := [Run.open(folder) for folder in folders]):
        raise FeatshardError("Give at least one run to caption with.")
    for run in runs:
        run.weights()
        if run.description.words != runs[0].description.words:
            raise FeatshardError(
                f"{run.folder} and {runs[0].folder} have different vocabularies, so they make no ensemble."
            )
    return runs


class Ensemble:
    """Several threads may use it at once."""

    def __init__(self, runs: Sequence[Run], resources: Resources, *, tabulate: bool = False) -> None:
        self.runtime, self._vocabulary = captioner_runtime(resources), runs[0].vocabulary()
        self.features = [RunFeatures(run) for run in runs]
        with memory_checked():
            models = [load_model(run).to(self.runtime.device) for run in runs]
            self._decoders = [Decoder(model, self.runtime.dtype, tabulate=tabulate) for model in models]

    def batch_size(self, settings: SearchSettings) -> int:
        per_image = settings.beam if settings.nucleus is None else settings.n_best
        return max(1, (GPU_ROWS if self.runtime.on_gpu else CPU_ROWS) // per_image)

    def caption(self, source: FeatureSource, ids: Sequence[str], settings: SearchSettings) -> list[Caption]:
        steps = [
            ModelStepper(decoder, features.reading(source).tensors(ids, self.runtime.device))
            for decoder, features in zip(self._decoders, self.features, strict=True)
        ]
        infos = [source.image(image) for image in ids]
        found = search(EnsembleStepper(steps), settings, [xxh3_64_intdigest(x.digest, settings.seed) for x in infos])
        captions = []
        for info, rows, scores in zip(infos, found.tokens.tolist(), found.scores.tolist(), strict=True):
            best, *others = (
                Alternative(self._vocabulary.decode(tokens), round(score, 4))
                for tokens, score in zip(rows, scores, strict=True)
                if END in tokens and score > -torch.inf
            )
            is_cut = rows[0].index(END) == settings.max_words
            captions.append(Caption(info.id, best.caption, best.score, is_cut, others))
        return captions

    def explain(self, source: FeatureSource, caption: Caption) -> Explanation:
        """By the first run."""
        return explain(self._decoders[0], self.features[0].reading(source), caption)
