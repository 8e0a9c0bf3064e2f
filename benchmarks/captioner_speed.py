"""Times cross-entropy training, self-critical training and beam 3 beside ImageCaptioning.pytorch's Up-Down
(sizes 1000/1000/512, regions projected to 1000), then `cfg` and `sda` at their papers' sizes.

A step has 16 images with five captions or samples each, and a greedy baseline. Each model first learns for
--warm-up steps, so that its captions end, and the peer then gets our Up-Down's weights. With --warm-up 0 the end
token is suppressed instead, and every sample and beam runs for 16 words. The peer has its features in memory;
featshard reads them from the store, and its beam figure is a whole caption job, loading included.
PEER is a checkout of ruotianluo/ImageCaptioning.pytorch with its `cider` submodule.
"""

import contextlib
import io
import resource
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import safetensors.torch
import torch
from msgspec.structs import replace

from benchmarks.captioning_peer import keep_equivalent, load_peer
from benchmarks.timing import machine, timed, timed_in_new_process
from featshard.captioner import run_folder
from featshard.captioner.config import Offered
from featshard.captioner.data import Dataset, Vocabulary, load_dataset
from featshard.captioner.models.registry import family_of
from featshard.captioner.runtime import captioner_runtime
from featshard.captioner.search_settings import SearchSettings
from featshard.captioner.training.checkpoint import save_weights
from featshard.captioner.training.optimizers import make_optimizer, update
from featshard.captioner.training.team import Team
from featshard.captioner.training.trainer import Setting, Trainer
from featshard.cli.figure_table import print_figures
from featshard.compute.resources import Resources
from featshard.extract.concepts.recipe import ConceptRecipe
from featshard.pipelines import caption
from featshard.pipelines.run_features import RunFeatures
from featshard.pipelines.training import run_setup
from featshard.store import FeatureStore

IMAGES, PER_IMAGE, WORDS, DECODING_BATCH = 16, 5, 16, 50
UNCHANGING_RATE = 1e-7
DECODING = {"split": "val", "search": SearchSettings(max_words=WORDS), "device": "cpu"}


class Measured(NamedTuple):
    figures: list[float]
    captions: list[str]


def rate(step: Callable[[np.ndarray], object], images: int, steps: int, untimed: int = 1) -> float:
    """Images a second, after `untimed` steps."""
    batches = np.arange(images * (steps + untimed)).reshape(-1, images)
    seconds = [timed(partial(step, batch))[0] for batch in batches]
    return images * steps / sum(seconds[untimed:])


def peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def peer_rates(peer: Path, weights: Path, store: FeatureStore, dataset: Dataset, steps: int) -> Measured:
    model, losses = load_peer(peer, safetensors.torch.load_file(weights), WORDS, PER_IMAGE)
    vocabulary, images = dataset.vocabulary(), dataset.split("val")[: 4 * DECODING_BATCH]
    optimizer, captions = torch.optim.Adam(model.parameters(), UNCHANGING_RATE), []
    regions = torch.tensor(store.batch([image.id for image in images], "regions")["features"]).float()
    labels = torch.zeros(len(images), PER_IMAGE, WORDS + 2, dtype=torch.long)
    for rows, image in zip(labels, images, strict=True):
        for row, words in zip(rows, image.captions, strict=False):
            row[1 : 1 + len(words[:WORDS])] = torch.tensor(vocabulary.encode(words[:WORDS]))
    masks = (torch.arange(WORDS + 2) < (labels > 0).sum(2, keepdim=True) + 2).float()

    def learn(self_critical: bool, batch: np.ndarray) -> None:
        optimizer.zero_grad()
        inputs = regions[batch].mean(1), regions[batch], labels[batch], masks[batch], None
        references = list(labels[batch, :, 1:-1].numpy())
        losses(*inputs, references, torch.arange(len(batch)), self_critical, False, False)["loss"].backward()
        torch.nn.utils.clip_grad_value_(model.parameters(), 0.1)
        optimizer.step()

    @torch.no_grad()
    def decode(batch: np.ndarray) -> None:
        inputs = regions[batch].mean(1), regions[batch], None
        tokens, _ = model.eval()(*inputs, opt={"beam_size": 3, "sample_n": 1}, mode="sample")
        captions.extend(vocabulary.decode([each for each in row if each]) for row in tokens.tolist())

    with contextlib.redirect_stdout(io.StringIO()):
        beam = rate(decode, DECODING_BATCH, 3)
        model.train()
        xe, scst = (
            PER_IMAGE * rate(partial(learn, False), IMAGES, steps),
            rate(partial(learn, True), IMAGES, steps, untimed=2),
        )
    return Measured([xe, scst, beam, peak_gigabytes()], captions)


def our_rates(name: str, folder: Path, store: FeatureStore, dataset: Dataset, warm_up: int, steps: int) -> Measured:
    config, updown = (family_of(each).sized(each, "paper", Offered()) for each in (name, "updown"))
    if name == "updown":
        config = replace(config, project_regions=True, rectify_regions=True)
    schedule = config.schedule("paper", len(dataset.images))
    runtime, images = captioner_runtime(Resources("cpu", "auto")), dataset.split("train")
    folder.mkdir()
    run = run_folder.Run(folder, run_setup.describe_run(store, dataset, config, schedule, 0))
    run_setup.begin_run(run, dataset, set(), ConceptRecipe.of_store(store.snapshot), None)
    setting = Setting(read=None, runtime=runtime, team=Team(), on_step=None, say=None)
    trainer, features, random = Trainer(run, images, [], setting), RunFeatures(run, store), np.random.default_rng(0)

    def learn(objective: Callable[..., object], batch: np.ndarray) -> None:
        objective(batch, features.tensors([images[index].id for index in batch], runtime.device), random)
        update(trainer.model, optimizer, stage, 0)

    stage = updown.schedule("paper", len(images)).xe
    optimizer = make_optimizer(trainer.model, stage)
    for step in range(warm_up + 1):
        if step:
            learn(trainer.cross_entropy, random.integers(len(images), size=IMAGES))
        if name == "updown":
            keep_equivalent(trainer.model)
    if not warm_up:
        trainer.model.output.bias.data[Vocabulary.END] = -30
    save_weights(run.folder / run_folder.WEIGHTS, trainer.model)
    stage = replace(schedule.xe, learning_rate=UNCHANGING_RATE)
    optimizer = make_optimizer(trainer.model, stage)
    xe = PER_IMAGE * rate(partial(learn, trainer.cross_entropy), IMAGES, steps)
    scst = rate(partial(learn, trainer.self_critical), IMAGES, steps, untimed=steps)  # kernels are built for each size
    report = timed_in_new_process(partial(caption, run.folder, store, **DECODING))[1]
    figures = [xe, scst, report.captioned / report.seconds, peak_gigabytes()]
    return Measured(figures, [each.caption for each in report.captions])


@click.command(help=__doc__)
@click.argument("path", metavar="STORE", type=Path)
@click.option("--captions", type=Path, required=True)
@click.option("--splits", type=Path)
@click.option("--peer", type=Path, required=True)
@click.option("--models", default="updown,cfg,sda", show_default=True)
@click.option("--warm-up", default=120, show_default=True)
def main(path: Path, captions: Path, splits: Path | None, peer: Path, models: str, warm_up: int) -> None:
    store = FeatureStore.open(path)
    dataset = load_dataset(captions, splits, store.ids(), store=store)
    with tempfile.TemporaryDirectory() as work:
        results = {
            name: timed_in_new_process(partial(our_rates, name, Path(work, name), store, dataset, warm_up, 24))[1]
            for name in dict.fromkeys(["updown", *models.split(",")])
        }
        weights = Path(work, "updown", run_folder.WEIGHTS)
        theirs = results["peer's Up-Down"] = timed_in_new_process(
            partial(peer_rates, peer, weights, store, dataset, 10)
        )[1]
    rows = [[name, *(f"{figure:.1f}" for figure in each.figures)] for name, each in results.items()]
    ours = results["updown"]
    ratios = [f"{first / second:.1f}×" for first, second in zip(ours.figures, theirs.figures, strict=True)]
    same = np.mean([first == second for first, second in zip(ours.captions, theirs.captions, strict=False)])
    length = np.mean([len(each.split()) for each in ours.captions])
    print(f"Beam captions: {same:.0%} the same on both sides; {length:.1f} words on average")
    print(f"{machine()}; {len(dataset.vocabulary().words):,} words")
    print_figures(
        [["", "XE captions/s", "SCST images/s", "Beam images/s", "Peak GB"], *rows, ["updown's ratio", *ratios[:3], ""]]
    )


if __name__ == "__main__":
    main()
