"""The train job."""

import time
from dataclasses import dataclass

from msgspec.structs import replace

from featshard.captioner import run_folder
from featshard.captioner.config import (
    BASELINES,
    MODELS,
    SIZES,
    Baseline,
    ModelConfig,
    ModelName,
    Schedule,
    Size,
    default_schedule,
    model_config,
)
from featshard.captioner.data import load_dataset
from featshard.captioner.run_folder import Run
from featshard.captioner.training.checkpoint import Epoch, read_position
from featshard.captioner.training.team import Team
from featshard.compute.resources import Device, Precision, Resources
from featshard.extract.concepts.recipe import ConceptRecipe
from featshard.pipelines.execution.ray_session import ray_session
from featshard.pipelines.paths import PathLike, user_path
from featshard.pipelines.reporting import Reporter
from featshard.pipelines.training import run_setup
from featshard.pipelines.training.run_features import require_images
from featshard.pipelines.training.worker import TrainingJob
from featshard.store import FeatshardError, FeatureStore
from featshard.store.errors import check_choice


@dataclass(frozen=True)
class TrainingReport:
    best: Epoch  # whose weights the run captions with
    history: list[Epoch]
    seconds: float


def train(
    store: PathLike | FeatureStore,
    captions: PathLike,
    run: PathLike,
    *,
    model: ModelName | ModelConfig,
    splits: PathLike | None = None,
    size: Size = "paper",
    schedule: Schedule | None = None,
    xe_epochs: int | None = None,
    scst_epochs: int | None = None,
    baseline: Baseline | None = None,
    seed: int = 0,
    allow_unmatched: bool = False,
    workers: int | None = None,
    address: str | None = None,
    device: Device = "auto",
    precision: Precision = "auto",
    reporter: Reporter | None = None,
) -> TrainingReport:
    """Train a captioner into the folder `run`, or go on with the one that is there.

    The arguments are the options of `featshard train`. A `ModelConfig` or a `schedule` replaces what
    `size` would choose.
    """
    started, reporter = time.monotonic(), reporter or Reporter()
    resources = Resources(device, precision, workers, address)
    name = model.name if isinstance(model, ModelConfig) else model
    check_choice("model", name, MODELS)
    check_choice("size", size, SIZES)
    features, folder = FeatureStore.of(store), user_path(run).absolute()
    dataset = load_dataset(captions, splits, features.ids(), allow_unmatched=allow_unmatched)
    for note in dataset.notes():
        reporter.message(note)
    if min(len(dataset.split("train")), len(dataset.split("val"))) < 2:
        raise FeatshardError(f"{captions}: training needs at least two training and two validation images.")
    schedule = schedule or default_schedule(name, size, len(dataset.split("train")))
    schedule = _adjusted(schedule, xe_epochs, scst_epochs, baseline)

    def on_epoch(epoch: Epoch) -> None:
        figure = "loss" if epoch.stage == "xe" else "reward"
        reporter.message(
            f"{epoch.stage} epoch {epoch.epoch}: {figure} {epoch.train:.3f}, "
            f"validation CIDEr {epoch.cider:.3f} ({epoch.seconds:.0f} s)"
        )

    with run_setup.claimed(folder) as existing:
        if not isinstance(model, ModelConfig):
            has_grid = "grid" in (existing.description.features if existing else features.groups())
            model = model_config(name, size, has_grid=has_grid)
        wanted = run_setup.describe_run(features, dataset, model, schedule, seed)
        current = Run(folder, run_setup.resumed(existing, wanted) if existing else wanted)
        concepts = ConceptRecipe.of_store(features.snapshot) if "concepts" in model.groups and not existing else None
        if concepts:
            run_setup.refuse_leaks(features, dataset, concepts)
        job = TrainingJob(current, features, dataset.split("train"), dataset.split("val"), device, precision)
        for group, version in wanted.features.items():
            if not (existing and group == "concepts"):
                require_images(features, version, [image.id for image in (*job.train, *job.val)])
        run_setup.begin_run(current, dataset, concepts)
        if resources.workers or resources.address:
            with ray_session(address):
                from featshard.pipelines.training.on_ray import train_on_ray

                train_on_ray(job, workers, reporter, on_epoch)
        else:
            job.work(Team(), reporter.progress, on_epoch)
    history = read_position(folder / run_folder.CHECKPOINT).history
    return TrainingReport(max(reversed(history), key=lambda epoch: epoch.cider), history, time.monotonic() - started)


def _adjusted(
    schedule: Schedule, xe_epochs: int | None, scst_epochs: int | None, baseline: Baseline | None
) -> Schedule:
    xe = schedule.xe if xe_epochs is None else replace(schedule.xe, epochs=xe_epochs)
    scst = schedule.scst if scst_epochs is None else replace(schedule.scst, epochs=scst_epochs)
    if xe.epochs < 1 or scst.epochs < 0:
        raise FeatshardError("--xe-epochs must be at least 1, and --scst-epochs at least 0.")
    check_choice("baseline", baseline or schedule.baseline, BASELINES)
    return replace(schedule, xe=xe, scst=scst, baseline=baseline or schedule.baseline)
