"""Times extraction, both training stages and beam 3 on a GPU beside plain PyTorch under autocast, and compares
featshard's results there, in its default precision and in float32, with its float32 results on the CPU.

It needs neither Ray nor a download. Extraction includes loading the model. Up-Down has sizes 1000/1000/512 and the
Transformer is the small one. The end token is suppressed, so every sample and beam runs for 16 words. The plain side
has its features in main memory and borrows featshard's CIDEr; featshard reads the store. The weights are untrained, so
near ties between words are common, and rounding changes more captions than it would a trained model's.
"""

import copy
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from benchmarks.captioner_speed import (
    DECODING_BATCH,
    IMAGES,
    PER_IMAGE,
    WORDS,
    benchmarked_config,
    benchmarked_schedule,
    peer_features,
    rate,
)
from benchmarks.extraction import BACKBONE
from benchmarks.generated_inputs import write_captions, write_features, write_jpegs
from benchmarks.plain_captioners import Transformer, UpDown
from benchmarks.plain_extraction import plain_resnet, plain_siglip
from benchmarks.timing import machine, timed
from featshard.captioner.data import load_dataset
from featshard.captioner.decoding.search import END, PAD, beam_search, sample
from featshard.captioner.decoding.steppers import Decoder, ModelStepper
from featshard.captioner.metrics import CiderReward
from featshard.captioner.models.arithmetic import Arithmetic
from featshard.captioner.run_folder import Run
from featshard.captioner.runtime import captioner_runtime
from featshard.captioner.search_settings import SearchSettings
from featshard.captioner.training import losses
from featshard.captioner.training.optimizers import make_optimizer, update
from featshard.captioner.training.team import Team
from featshard.captioner.training.trainer import Setting, Trainer
from featshard.cli.figure_table import print_figures
from featshard.compute.resources import Resources
from featshard.compute.runtime import Runtime
from featshard.pipelines import extract
from featshard.pipelines.run_features import RunFeatures
from featshard.pipelines.training import run_setup
from featshard.store import FeatshardError, FeatureStore
from featshard.store.upkeep.diff import diff
from tests.support.seeded import save_seeded_detr, save_seeded_siglip, save_seeded_timm

HEADER = ["", "featshard", "Plain", "Ratio", "Against the CPU", "Default", "float32"]
PHOTOGRAPHS, STEPS, COMPARED = 4000, 50, 64  # at scale 1
CAPTIONED = 400
PLAIN_CAPTIONERS = {"updown": UpDown, "transformer": Transformer}
PRECISIONS = ("auto", "float32")
SEARCH = SearchSettings(max_words=WORDS)


def gpu_rows(device: str, scale: float) -> list[list[str]]:
    """The table, headings first. Raises `FeatshardError` at once if the device is not there."""
    Runtime.choose(device, "auto")
    photographs, steps, compared = (max(1, round(count * scale)) for count in (PHOTOGRAPHS, STEPS, COMPARED))
    with tempfile.TemporaryDirectory() as temporary:
        rows = [HEADER, *extraction_rows(Path(temporary), device, photographs, compared)]
        store = write_features(Path(temporary, "features"), CAPTIONED, ("regions", "grid", "global"))
        for name in PLAIN_CAPTIONERS:
            rows += Captioners(name, store, Path(temporary), device).rows(steps, min(compared, CAPTIONED))
        return rows


def row(work: str, ours: float, plain: float | None, measure: str, agreement: list[str]) -> list[str]:
    beside = [f"{plain:,.1f}", f"{ours / plain:.1f}×"] if plain else ["", ""]
    return [work, f"{ours:,.1f}", *beside, measure, *agreement]


def extraction_rows(folder: Path, device: str, count: int, compared: int) -> Iterator[list[str]]:
    paths = write_jpegs(folder / "photos", count)
    resnet, siglip = save_seeded_timm(BACKBONE, folder / "resnet.safetensors"), save_seeded_siglip(folder / "siglip")
    detr, backbone = save_seeded_detr(folder / "detr"), {"features": ["grid", "global"]}
    works = {
        "ResNet-50": (backbone | {"preset": "compact", "backbone_weights": resnet}, partial(plain_resnet, BACKBONE)),
        "SigLIP 2": (backbone | {"backbone_weights": siglip}, plain_siglip),
        "The default preset": (
            {"backbone_weights": siglip, "detector_weights": detr},
            None,
        ),
    }
    for title, (options, plain) in works.items():
        with tempfile.TemporaryDirectory(dir=folder) as work:
            ours = partial(extracted, Path(work), **options)
            exact = ours("exact", paths[:compared], device="cpu", precision="float32")
            reports = [diff(exact, ours(each, paths[:compared], device=device, precision=each)) for each in PRECISIONS]
            worst = [min(each[group].measures["cosine"].worst for group in ("grid", "global")) for each in reports]
            our_rate, plain_rate = count / timed(partial(ours, "timed", paths, device=device))[0], None
            if plain:
                plain = partial(plain, out=Path(work), weights=options["backbone_weights"], device=device)
                plain(paths[:compared])  # a warm-up, as the comparisons were ours
                plain_rate = count / timed(partial(plain, paths))[0]
        yield row(f"{title}, images/s", our_rate, plain_rate, "worst cosine", [f"{each:.5f}" for each in worst])


def extracted(folder: Path, name: str, paths: list[Path], **options: Any) -> FeatureStore:
    if failures := extract(paths, folder / name, workers=0, **options).failures:
        raise FeatshardError(f"{failures[0].id}: {failures[0].reason}")
    return FeatureStore.open(folder / name)


class Captioners:
    def __init__(self, name: str, store: FeatureStore, folder: Path, device: str) -> None:
        self.name, self.store, self.device = name, store, device
        dataset = load_dataset(write_captions(folder / "captions.json", self.store), None, self.store.ids())
        config = benchmarked_config(name)
        run = Run(folder, run_setup.describe_run(self.store, dataset, config, benchmarked_schedule(config), 0))
        self.images, self.vocabulary = dataset.split("train"), run.vocabulary()
        self.runtime, self.features = captioner_runtime(Resources(device, "auto")), RunFeatures(run, self.store)
        setting = Setting(read=None, runtime=self.runtime, team=Team(), on_step=None, say=None)
        self.trainer = Trainer(run, self.images, [], setting)
        self.stage = replace(run.description.schedule.xe, learning_rate=1e-6)
        self.trainer.model.output.bias.data[END] = -100
        if name == "updown":
            self.trainer.model.output.weight.data *= 30  # or the biases alone would choose the words
        self.targets = torch.full((CAPTIONED, PER_IMAGE, WORDS + 1), PAD)
        for of_image, image in zip(self.targets, self.images, strict=True):
            for tokens, words in zip(of_image, image.captions, strict=True):
                tokens[: len(words) + 1] = torch.tensor([*self.vocabulary.encode(words), END])

    def rows(self, steps: int, compared: int) -> list[list[str]]:
        loss, samples, beams = self.results(captioner_runtime(Resources("cpu", "float32")), compared)
        others = [self.results(captioner_runtime(Resources(self.device, each)), compared) for each in PRECISIONS]
        ours, plain = self.our_rates(steps), self.plain_rates(steps)
        differences = [f"{abs(other[0] / loss - 1):.1e}" for other in others]
        same_samples, same_beams = [same(samples, o[1]) for o in others], [same(beams, o[2]) for o in others]
        return [
            row(f"{self.name}: cross-entropy, captions/s", ours[0], plain[0], "relative loss difference", differences),
            row(f"{self.name}: self-critical, images/s", ours[1], plain[1], "same cold samples", same_samples),
            row(f"{self.name}: beam 3, images/s", ours[2], plain[2], "same captions", same_beams),
        ]

    @torch.no_grad()
    def results(self, runtime: Runtime, count: int) -> tuple[float, Tensor, Tensor]:
        """The loss without dropout, samples from fixed draws, and the best beams."""
        model = copy.deepcopy(self.trainer.model).to(runtime.device)
        features, targets = self.read(np.arange(count), runtime), self.targets[:count].to(runtime.device)
        step = ModelStepper(Decoder(model, runtime.dtype, tabulate=False), features)
        draws = torch.rand(targets.shape, generator=torch.Generator().manual_seed(0))
        loss = losses.cross_entropy(model, Arithmetic(runtime.dtype), features, targets, 0).item()
        # Cold, since among thousands of equally likely words any rounding moves a draw to a neighbour.
        return loss, sample(step, draws, SEARCH, 0.05).tokens.cpu(), beam_search(step, SEARCH).tokens.cpu()

    def read(self, batch: np.ndarray, runtime: Runtime) -> dict[str, Tensor]:
        return self.features.tensors([self.images[index].id for index in batch], runtime.device)

    def rate(self, step: Callable[[np.ndarray], object], images: int, steps: int) -> float:
        def finished(batch: np.ndarray) -> None:
            step(batch % CAPTIONED)
            if self.runtime.on_gpu:
                torch.cuda.synchronize()

        return rate(finished, images, steps)

    def our_rates(self, steps: int) -> list[float]:
        trainer, runtime = self.trainer, self.runtime
        optimizer, random = make_optimizer(trainer.model, self.stage), np.random.default_rng(0)

        def learn(objective: Callable[..., object], batch: np.ndarray) -> None:
            objective(batch, self.read(batch, runtime), random)
            update(trainer.model, optimizer, self.stage, 0)

        def decode(batch: np.ndarray) -> None:
            beam_search(ModelStepper(decoder, self.read(batch, runtime)), SEARCH).tokens.tolist()

        xe = PER_IMAGE * self.rate(partial(learn, trainer.cross_entropy), IMAGES, steps)
        scst = self.rate(partial(learn, trainer.self_critical), IMAGES, steps)
        decoder = Decoder(trainer.model, runtime.dtype, tabulate=True)
        return [xe, scst, self.rate(decode, DECODING_BATCH, steps)]

    def plain_rates(self, steps: int) -> list[float]:
        torch.manual_seed(0)
        device = self.runtime.device
        model = PLAIN_CAPTIONERS[self.name](len(self.vocabulary)).to(device)
        model.output.bias.data[END] = -30
        features = peer_features(self.name, self.store, [image.id for image in self.images]).to(self.runtime.dtype)
        autocast = partial(torch.autocast, device.type, torch.bfloat16, enabled=self.runtime.dtype == torch.bfloat16)
        reward = CiderReward([image.captions for image in self.images], self.vocabulary)
        optimizer = torch.optim.Adam(model.parameters(), self.stage.learning_rate, fused=True)

        def learn(self_critical: bool, batch: np.ndarray) -> None:
            optimizer.zero_grad()
            with autocast():
                if self_critical:
                    loss = model.self_critical(features[batch].to(device), batch, reward, PER_IMAGE, WORDS)
                else:
                    loss = model.cross_entropy(features[batch].to(device), self.targets[batch].to(device))
            loss.backward()
            optimizer.step()

        @autocast()
        def decode(batch: np.ndarray) -> None:
            model.beam_search(features[batch].to(device), SEARCH.beam, WORDS).tolist()

        xe = PER_IMAGE * self.rate(partial(learn, False), IMAGES, steps)
        return [xe, self.rate(partial(learn, True), IMAGES, steps), self.rate(decode, DECODING_BATCH, steps)]


def same(first: Tensor, second: Tensor) -> str:
    return f"{(first == second).all(dim=-1).float().mean():.0%}"


@click.command(help=__doc__)
@click.option("--device", type=click.Choice(["cuda", "cpu"]), default="cuda", show_default=True)
@click.option("--scale", type=click.FloatRange(0, min_open=True), default=1.0, help="Multiplies the images and steps.")
def main(device: str, scale: float) -> None:
    if device == "cuda" and not torch.cuda.is_available():
        raise click.ClickException("PyTorch sees no GPU here. --device cpu --scale 0.01 tries the benchmark without.")
    print(f"{torch.cuda.get_device_name() if device == 'cuda' else 'No GPU'}; {machine()}")
    print_figures(gpu_rows(device, scale))


if __name__ == "__main__":
    main()
