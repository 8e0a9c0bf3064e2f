"""The train job."""

import time
from dataclasses import dataclass
from functools import partial

import msgspec
from msgspec.structs import replace

from featshard.captioner import run_folder
from featshard.captioner.config import BASELINES, SIZES, Baseline, FamilyConfig, ModelConfig, Schedule, Size
from featshard.captioner.data import load_dataset
from featshard.captioner.models.registry import family_of
from featshard.captioner.run_folder import Run
from featshard.captioner.training.checkpoint import Epoch, read_position
from featshard.captioner.training.team import Team
from featshard.compute.resources import Device, Precision, Resources
from featshard.extract.concepts.recipe import ConceptRecipe
from featshard.pipelines.execution.ray_session import ray_session
from featshard.pipelines.paths import PathLike, user_path
from featshard.pipelines.reporting import Reporter
from featshard.pipelines.run_features import require_images
from featshard.pipelines.training import run_setup
from featshard.pipelines.training.worker import TrainingJob
from featshard.pipelines.viewing.photo_files import refuse_changed_photographs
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
    model: str | ModelConfig | FamilyConfig,
    splits: PathLike | None = None,
    feature_set: str | None = None,
    size: Size = "paper",
    schedule: Schedule | None = None,
    xe_epochs: int | None = None,
    scst_epochs: int | None = None,
    baseline: Baseline | None = None,
    seed: int = 0,
    image_column: str | None = None,
    caption_column: str | None = None,
    ignore_folders: bool = False,
    allow_unmatched: bool = False,
    allow_changed: bool = False,
    workers: int | None = None,
    address: str | None = None,
    device: Device = "auto",
    precision: Precision = "auto",
    reporter: Reporter | None = None,
) -> TrainingReport:
    """Train a captioner into the folder `run`, or go on with the one that is there.

    The arguments are the options of `featshard train`. A config or a `schedule` replaces what `size` would choose.
    """
    started, reporter = time.monotonic(), reporter or Reporter()
    resources = Resources(device, precision, workers, address)
    family = family_of(model if isinstance(model, str) else model.name)
    check_choice("size", size, SIZES)
    features, folder = FeatureStore.of(store), user_path(run).absolute()
    load = partial(
        load_dataset,
        captions,
        splits,
        store=features,
        image_column=image_column,
        caption_column=caption_column,
        ignore_folders=ignore_folders,
        allow_unmatched=allow_unmatched,
    )
    dataset = run_setup.dataset_for(folder, features, load)
    for note in dataset.notes():
        reporter.message(note)
    train_images, val_images = dataset.split("train"), dataset.split("val")
    if min(len(train_images), len(val_images)) < 2:
        raise FeatshardError(f"{captions}: training needs at least two training and two validation images.")
    with run_setup.claimed(folder) as existing:
        if not (existing or allow_changed):
            refuse_changed_photographs(features, (image.id for image in dataset.images))
        if isinstance(model, str):
            model = family.sized(model, size, has_grid=run_setup.grid_adds_to_regions(features, feature_set, existing))
        model = msgspec.convert(model, family, from_attributes=True)
        schedule = _adjusted(schedule or model.schedule(size, len(train_images)), xe_epochs, scst_epochs, baseline)
        wanted = run_setup.describe_run(features, dataset, model, schedule, seed, feature_set)
        current = Run(folder, run_setup.resumed(existing, wanted) if existing else wanted)
        new_concepts = None if existing else wanted.features.get("concepts")
        concepts = ConceptRecipe.of_store(features.snapshot, new_concepts.group) if new_concepts else None
        if concepts:
            run_setup.refuse_leaks(features, dataset, concepts)
        job = TrainingJob(current, features, train_images, val_images, resources)
        for kind, version in wanted.features.items():
            if not (existing and kind == "concepts"):
                require_images(features, version, [image.id for image in (*job.train, *job.val)])
        run_setup.begin_run(current, dataset, concepts)
        if workers or address:
            with ray_session(address):
                from featshard.pipelines.training.on_ray import train_on_ray

                train_on_ray(job, reporter)
        else:
            job.work(Team(), reporter.progress, reporter.message)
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
