"""Times cross-entropy training, self-critical training and beam 3 beside ImageCaptioning.pytorch's Up-Down
(sizes 1000/1000/512, regions projected to 1000), then `cfg` and `sda` at their papers' sizes.

A step has 16 images with five captions or samples each, and a greedy baseline. The weights are untrained and
the end token is suppressed, so every sample and beam runs for 16 words on both sides. The peer has its features
in memory; featshard reads them from the store, and its beam figure is a whole caption job, loading included.
PEER is a checkout of ruotianluo/ImageCaptioning.pytorch with its `cider` submodule.
"""

import contextlib
import importlib
import io
import resource
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import click
import numpy as np
import torch
from msgspec.structs import replace

from benchmarks.timing import machine, timed, timed_in_new_process
from featshard.captioner import run_folder
from featshard.captioner.config import default_schedule, model_config
from featshard.captioner.data import Dataset, Vocabulary, load_dataset
from featshard.captioner.search_settings import SearchSettings
from featshard.captioner.training.checkpoint import save_weights
from featshard.captioner.training.optimizers import make_optimizer, update
from featshard.captioner.training.team import Team
from featshard.captioner.training.trainer import Setting, Trainer
from featshard.cli.figure_table import print_figures
from featshard.extract.concepts.recipe import ConceptRecipe
from featshard.pipelines import caption, run_setup
from featshard.pipelines.run_features import RunFeatures
from featshard.pipelines.training_worker import captioner_runtime
from featshard.store import FeatureStore

IMAGES, PER_IMAGE, WORDS, DECODING_BATCH = 16, 5, 16, 50


def rate(step: Callable[[np.ndarray], object], images: int, steps: int) -> float:
    """Images a second, after a step to warm up."""
    first, *batches = np.arange(images * (steps + 1)).reshape(-1, images)
    step(first)
    return images * steps / timed(lambda: [step(batch) for batch in batches])[0]


def peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def peer_rates(peer: Path, store: FeatureStore, dataset: Dataset, steps: int) -> list[float]:
    sys.path[:0] = [str(peer), str(peer / "cider")]
    models, wrapper, rewards = (
        importlib.import_module(f"captioning.{name}") for name in ("models", "modules.loss_wrapper", "utils.rewards")
    )
    # It expects frequencies from a file. Their values do not change its speed.
    rewards.CiderD_scorer = rewards.CiderD(df="corpus")
    vars(rewards.CiderD_scorer.cider_scorer).update(df_mode="given", ref_len=8.7, document_frequency=defaultdict(float))
    vocabulary, images = dataset.vocabulary(), dataset.split("train")[: 4 * DECODING_BATCH]
    sizes = {"input_encoding_size": 1000, "rnn_size": 1000, "att_hid_size": 512, "num_layers": 2, "max_length": WORDS}
    sizes |= {"fc_feat_size": 2048, "att_feat_size": 2048, "vocab_size": len(vocabulary) - 1}
    training = {"drop_prob_lm": 0.5, "label_smoothing": 0, "structure_loss_type": "", "train_sample_n": PER_IMAGE}
    training |= {"cider_reward_weight": 1, "bleu_reward_weight": 0, "sc_sample_method": "greedy", "sc_beam_size": 1}
    training |= {"train_sample_method": "sample", "train_beam_size": 1, "use_ppo": 0}
    words = dict.fromkeys(map(str, range(1, len(vocabulary))), "")
    options = SimpleNamespace(caption_model="updown", vocab=words, **sizes, **training)
    model = models.setup(options)
    model.logit.bias.data[0] = -30
    losses, optimizer = wrapper.LossWrapper(model, options), torch.optim.Adam(model.parameters(), 1e-6)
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
        model.eval()(regions[batch].mean(1), regions[batch], None, opt={"beam_size": 3, "sample_n": 1}, mode="sample")

    with contextlib.redirect_stdout(io.StringIO()):
        training = [
            PER_IMAGE * rate(partial(learn, False), IMAGES, steps),
            rate(partial(learn, True), IMAGES, steps // 2),
        ]
        return [*training, rate(decode, DECODING_BATCH, 3), peak_gigabytes()]


def our_rates(name: str, store: FeatureStore, dataset: Dataset, steps: int) -> list[float]:
    config, schedule = (
        replace(model_config(name, "paper", has_grid=False), project_regions=True),
        default_schedule(name, "paper"),
    )
    runtime, images = captioner_runtime("cpu", "auto"), dataset.split("train")
    with tempfile.TemporaryDirectory() as folder:
        run = run_folder.Run(Path(folder), run_setup.describe_run(store, dataset, config, schedule, 0))
        run_setup.begin_run(run, dataset, ConceptRecipe.of_store(store.snapshot))
        setting = Setting(
            read=None, device=runtime.device, dtype=runtime.dtype, team=Team(), on_step=None, on_epoch=None
        )
        trainer, features = Trainer(run, images, [], setting), RunFeatures(run, store)
        trainer.model.output.bias.data[Vocabulary.END] = -30
        stage = replace(schedule.xe, learning_rate=1e-6)
        optimizer = make_optimizer(trainer.model, stage)

        def learn(objective: Callable[..., object], batch: np.ndarray) -> None:
            objective(
                batch, features.tensors([images[index].id for index in batch], runtime.device), np.random.default_rng(0)
            )
            update(trainer.model, optimizer, stage, 0)

        xe = PER_IMAGE * rate(partial(learn, trainer.cross_entropy), IMAGES, steps)
        scst = rate(partial(learn, trainer.self_critical), IMAGES, steps // 2)
        save_weights(run.folder / run_folder.WEIGHTS, trainer.model)
        report = caption(run.folder, store.location, split="val", search=SearchSettings(max_words=WORDS), device="cpu")
    return [xe, scst, report.captioned / report.seconds, peak_gigabytes()]


@click.command(help=__doc__)
@click.argument("path", metavar="STORE", type=Path)
@click.option("--captions", type=Path, required=True)
@click.option("--splits", type=Path)
@click.option("--peer", type=Path, required=True)
@click.option("--models", default="updown,cfg,sda", show_default=True)
def main(path: Path, captions: Path, splits: Path | None, peer: Path, models: str) -> None:
    store = FeatureStore.open(path)
    dataset = load_dataset(captions, splits, store.ids())
    results = {"peer's Up-Down": timed_in_new_process(partial(peer_rates, peer, store, dataset, 10))[1]}
    results |= {
        name: timed_in_new_process(partial(our_rates, name, store, dataset, 48))[1] for name in models.split(",")
    }
    rows = [[name, *(f"{figure:.1f}" for figure in figures)] for name, figures in results.items()]
    ratios = [
        f"{ours / theirs:.1f}×" for ours, theirs in zip(results["updown"], results["peer's Up-Down"], strict=True)
    ]
    print(f"{machine()}; {len(dataset.vocabulary().words):,} words")
    print_figures(
        [["", "XE captions/s", "SCST images/s", "Beam images/s", "Peak GB"], *rows, ["updown's ratio", *ratios[:3], ""]]
    )


if __name__ == "__main__":
    main()
