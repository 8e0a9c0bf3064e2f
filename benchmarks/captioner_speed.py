"""Times cross-entropy training, self-critical training and beam 3. `updown` runs beside ImageCaptioning.pytorch's
Up-Down (sizes 1000/1000/512, regions of 2,048 projected to 1000), and the small `transformer` beside its Transformer at
the same sizes, with and without its cache. `cfg` and `sda` have their papers' sizes, and no peer.

A step has 16 images with five captions or samples each, and a greedy baseline. Each model first learns for
--warm-up steps, so that its captions end; the peer's Up-Down gets our weights instead. With --warm-up 0 our end
token is suppressed, and every sample and beam runs for 16 words. Where the CPU has bfloat16, the peer runs
under autocast. It has its features in memory; featshard reads them from the store, and its beam figure is a whole
caption job, loading included. PEER is a checkout of ruotianluo/ImageCaptioning.pytorch with its `cider` submodule,
which needs `six`.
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
from torch.nn import functional

from benchmarks.captioning_peer import Peer, keep_equivalent, load_transformer, load_up_down
from benchmarks.timing import machine, timed, timed_in_new_process
from featshard.captioner import run_folder
from featshard.captioner.config import FamilyConfig, Offered, Schedule, Stage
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


def peers_of(name: str, folder: Path, run: Path) -> dict[str, Callable[..., Peer]]:
    if name == "updown":
        return {"peer's Up-Down": partial(load_up_down, folder, safetensors.torch.load_file(run / run_folder.WEIGHTS))}
    if name != "transformer":
        return {}
    load = partial(load_transformer, folder, run_folder.Run.open(run).description.inputs.channels["grid"])
    return {"peer's Transformer": partial(load, False), "the same, cached": partial(load, True)}


def peer_features(name: str, store: FeatureStore, ids: list[str]) -> torch.Tensor:
    """The regions, or the tokens that our Transformer attends to."""
    if name == "updown":
        return torch.tensor(store.batch(ids, "regions")["features"]).float()
    grid, whole = (torch.tensor(store.batch(ids, group)["features"]).float() for group in ("grid", "global"))
    return torch.cat([whole[:, None], functional.adaptive_avg_pool2d(grid.permute(0, 3, 1, 2), 7).flatten(2).mT], dim=1)


def peer_rates(
    load: Callable[..., Peer], name: str, store: FeatureStore, dataset: Dataset, warm_up: int, steps: int
) -> Measured:
    vocabulary, images = dataset.vocabulary(), dataset.split("val")[: 4 * DECODING_BATCH]
    (model, losses), captions = load(len(vocabulary), WORDS, PER_IMAGE), []
    regions = peer_features(name, store, [image.id for image in images])
    has_bfloat16 = captioner_runtime(Resources("cpu", "auto")).dtype == torch.bfloat16
    autocast = partial(torch.autocast, "cpu", torch.bfloat16, enabled=has_bfloat16)
    labels = torch.zeros(len(images), PER_IMAGE, WORDS + 2, dtype=torch.long)
    for rows, image in zip(labels, images, strict=True):
        for row, words in zip(rows, image.captions, strict=False):
            row[1 : 1 + len(words[:WORDS])] = torch.tensor(vocabulary.encode(words[:WORDS]))
    masks = (torch.arange(WORDS + 2) < (labels > 0).sum(2, keepdim=True) + 2).float()

    def learn(self_critical: bool, batch: np.ndarray) -> None:
        optimizer.zero_grad()
        inputs = regions[batch].mean(1), regions[batch], labels[batch], masks[batch], None
        references = list(labels[batch, :, 1:-1].numpy())
        with autocast():
            loss = losses(*inputs, references, torch.arange(len(batch)), self_critical, False, False)["loss"]
        loss.backward()
        torch.nn.utils.clip_grad_value_(model.parameters(), 0.1)
        optimizer.step()

    @torch.no_grad()
    @autocast()
    def decode(batch: np.ndarray) -> None:
        inputs = regions[batch].mean(1), regions[batch], None
        tokens, _ = model.eval()(*inputs, opt={"beam_size": 3, "sample_n": 1}, mode="sample")
        captions.extend(vocabulary.decode([each for each in row if each]) for row in tokens.tolist())

    optimizer, random = torch.optim.Adam(model.parameters(), 5e-4), np.random.default_rng(0)
    for _ in range(warm_up if name == "transformer" else 0):
        learn(False, random.integers(len(images), size=IMAGES))
    optimizer = torch.optim.Adam(model.parameters(), UNCHANGING_RATE)
    with contextlib.redirect_stdout(io.StringIO()):
        beam = rate(decode, DECODING_BATCH, 3)
        model.train()
        xe, scst = (
            PER_IMAGE * rate(partial(learn, False), IMAGES, steps),
            rate(partial(learn, True), IMAGES, steps, untimed=2),
        )
    return Measured([xe, scst, beam, peak_gigabytes()], captions)


def benchmarked_config(name: str) -> FamilyConfig:
    config = family_of(name).sized(name, "small" if name == "transformer" else "paper", Offered())
    return replace(config, project_regions=True, rectify_regions=True) if name == "updown" else config


def benchmarked_schedule(config: FamilyConfig) -> Schedule:
    schedule = config.schedule("paper", 0)
    return replace(schedule, scst=replace(schedule.scst, temperature=1.0), baseline="greedy", max_words=WORDS)


def our_rates(name: str, folder: Path, store: FeatureStore, dataset: Dataset, warm_up: int, steps: int) -> Measured:
    config = benchmarked_config(name)
    schedule = benchmarked_schedule(config)
    runtime, images = captioner_runtime(Resources("cpu", "auto")), dataset.split("train")
    folder.mkdir()
    run = run_folder.Run(folder, run_setup.describe_run(store, dataset, config, schedule, 0))
    run_setup.begin_run(run, dataset, set(), ConceptRecipe.of_store(store.snapshot), None)
    setting = Setting(read=None, runtime=runtime, team=Team(), on_step=None, say=None)
    trainer, features, random = Trainer(run, images, [], setting), RunFeatures(run, store), np.random.default_rng(0)

    def learn(objective: Callable[..., object], batch: np.ndarray) -> None:
        objective(batch, features.tensors([images[index].id for index in batch], runtime.device), random)
        update(trainer.model, optimizer, stage, 0)

    stage = Stage(epochs=1, images=IMAGES, learning_rate=5e-4, patience=1)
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
@click.option("--models", default="updown,cfg,sda", show_default=True, help="Or transformer, on a siglip store.")
@click.option("--warm-up", default=120, show_default=True)
def main(path: Path, captions: Path, splits: Path | None, peer: Path, models: str, warm_up: int) -> None:
    store = FeatureStore.open(path)
    dataset = load_dataset(captions, splits, store.ids(), store=store)
    rows = [["", "XE captions/s", "SCST images/s", "Beam images/s", "Peak GB", "Words"]]
    for name in models.split(","):
        with tempfile.TemporaryDirectory() as work:
            run = Path(work, name)
            ours = timed_in_new_process(partial(our_rates, name, run, store, dataset, warm_up, 24))[1]
            theirs = {
                title: timed_in_new_process(partial(peer_rates, load, name, store, dataset, warm_up, 10))[1]
                for title, load in peers_of(name, peer, run).items()
            }
        for title, each in ({name: ours} | theirs).items():
            length = np.mean([len(caption.split()) for caption in each.captions])
            rows.append([title, *(f"{figure:.1f}" for figure in (*each.figures, length))])
        if theirs:
            ratios = ours.figures / np.max([each.figures for each in theirs.values()], axis=0)
            rows.append([f"{name}'s ratio", *(f"{ratio:.1f}×" for ratio in ratios[:3]), "", ""])
        if name == "updown":
            same = [a == b for a, b in zip(ours.captions, theirs["peer's Up-Down"].captions, strict=False)]
            print(f"Up-Down's beam captions: {np.mean(same):.0%} the same on both sides")
    print(f"{machine()}; {len(dataset.vocabulary().words):,} words")
    print_figures(rows)


if __name__ == "__main__":
    main()
