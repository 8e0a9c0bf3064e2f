"""Times ResNet-50 extraction, both training stages and beam 3 on a GPU beside plain PyTorch, and compares
featshard's results there, in its default precision and in float32, with its float32 results on the processor.

It needs neither Ray nor a download. Extraction includes loading the model. Up-Down has sizes 1000/1000/512, and
the end token is suppressed, so every sample and beam runs for 16 words. The plain side has its features in main
memory and borrows featshard's CIDEr; featshard reads the store. The weights are untrained, so near ties between
words are common, and rounding changes more captions than it would a trained model's.
"""

import copy
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click
import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from benchmarks.captioner_speed import DECODING_BATCH, IMAGES, PER_IMAGE, WORDS, rate
from benchmarks.extraction import BACKBONE
from benchmarks.generated_inputs import write_captions, write_jpegs, write_regions
from benchmarks.plain_pytorch import UpDown, extract_plainly
from benchmarks.timing import machine, timed
from featshard.captioner.config import Offered
from featshard.captioner.data import load_dataset
from featshard.captioner.decoding.search import END, PAD, beam_search, sample
from featshard.captioner.decoding.steppers import Decoder, ModelStepper
from featshard.captioner.metrics import CiderReward
from featshard.captioner.models.arithmetic import Arithmetic
from featshard.captioner.models.registry import family_of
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
from tests.support.seeded import save_seeded_timm

HEADER = ["", "featshard", "Plain", "Ratio", "Against the CPU", "Default", "float32"]
PHOTOGRAPHS, STEPS, COMPARED = 1000, 50, 100  # at scale 1
CAPTIONED = 400
PRECISIONS = ("auto", "float32")
SEARCH = SearchSettings(max_words=WORDS)


def gpu_rows(device: str, scale: float) -> list[list[str]]:
    """The table, headings first. Raises `FeatshardError` at once if the device is not there."""
    Runtime.choose(device, "auto")
    photographs, steps, compared = (max(1, round(count * scale)) for count in (PHOTOGRAPHS, STEPS, COMPARED))
    with tempfile.TemporaryDirectory() as temporary:
        extraction = extraction_row(Path(temporary), device, photographs, compared)
        return [HEADER, extraction, *Captioners(Path(temporary), device).rows(steps, min(compared, CAPTIONED))]


def row(work: str, ours: float, plain: float, measure: str, agreement: list[str]) -> list[str]:
    return [work, f"{ours:,.1f}", f"{plain:,.1f}", f"{ours / plain:.1f}×", measure, *agreement]


def extraction_row(folder: Path, device: str, count: int, compared: int) -> list[str]:
    paths, weights = write_jpegs(folder / "photos", count), save_seeded_timm(BACKBONE, folder / "resnet.safetensors")
    options = {"features": ["grid", "global"], "backbone": BACKBONE, "backbone_weights": weights, "workers": 0}

    def ours(name: str, some: list[Path], device: str, precision: str) -> FeatureStore:
        if failures := extract(some, folder / name, device=device, precision=precision, **options).failures:
            raise FeatshardError(f"{failures[0].id}: {failures[0].reason}")
        return FeatureStore.open(folder / name)

    exact = ours("exact", paths[:compared], "cpu", "float32")
    reports = [diff(exact, ours(each, paths[:compared], device, each)) for each in PRECISIONS]  # and a warm-up
    cosines = [f"{min(group.measures['cosine'].worst for group in report.values()):.5f}" for report in reports]
    plain = partial(extract_plainly, out=folder, name=BACKBONE, weights=weights, device=device)
    plain(paths[:compared])
    seconds = timed(partial(ours, "timed", paths, device, "auto"))[0], timed(partial(plain, paths))[0]
    return row("Extraction, images/s", count / seconds[0], count / seconds[1], "worst cosine", cosines)


class Captioners:
    def __init__(self, folder: Path, device: str) -> None:
        self.store, self.device = write_regions(folder / "regions", CAPTIONED), device
        dataset = load_dataset(write_captions(folder / "captions.json", self.store), None, self.store.ids())
        config = replace(family_of("updown").sized("updown", "paper", Offered()), project_regions=True)
        run = Run(folder, run_setup.describe_run(self.store, dataset, config, config.schedule("paper", CAPTIONED), 0))
        self.images, self.vocabulary = dataset.split("train"), run.vocabulary()
        self.runtime, self.features = captioner_runtime(Resources(device, "auto")), RunFeatures(run, self.store)
        setting = Setting(read=None, runtime=self.runtime, team=Team(), on_step=None, say=None)
        self.trainer = Trainer(run, self.images, [], setting)
        self.stage = replace(run.description.schedule.xe, learning_rate=1e-6)
        self.trainer.model.output.bias.data[END] = -30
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
        return [
            row("Cross-entropy, captions/s", ours[0], plain[0], "relative loss difference", differences),
            row(
                "Self-critical, images/s", ours[1], plain[1], "same cold samples", [same(samples, o[1]) for o in others]
            ),
            row("Beam 3, images/s", ours[2], plain[2], "same captions", [same(beams, o[2]) for o in others]),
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
        model = UpDown(len(self.vocabulary)).to(device)
        model.output.bias.data[END] = -30
        regions = torch.tensor(self.store.batch([image.id for image in self.images], "regions")["features"]).float()
        reward = CiderReward([image.captions for image in self.images], self.vocabulary)
        optimizer = torch.optim.Adam(model.parameters(), self.stage.learning_rate)

        def learn(self_critical: bool, batch: np.ndarray) -> None:
            optimizer.zero_grad()
            if self_critical:
                model.self_critical(regions[batch].to(device), batch, reward, PER_IMAGE, WORDS).backward()
            else:
                model.cross_entropy(regions[batch].to(device), self.targets[batch].to(device)).backward()
            optimizer.step()

        def decode(batch: np.ndarray) -> None:
            model.beam_search(regions[batch].to(device), SEARCH.beam, WORDS).tolist()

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
