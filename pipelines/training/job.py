"""The train job."""

import time
from dataclasses import dataclass
from functools import partial

import torch
from msgspec.structs import replace

from featshard.captioner import run_folder
from featshard.captioner.config import Baseline, FamilyConfig, ModelConfig, Schedule, Size
from featshard.captioner.data import Dataset, load_dataset
from featshard.captioner.run_folder import Run, RunDescription
from featshard.captioner.training.checkpoint import Epoch, read_position
from featshard.captioner.training.fine_tuning import grown_model
from featshard.captioner.training.team import Team
from featshard.compute import gpu
from featshard.compute.resources import Device, Precision, Resources
from featshard.extract.concepts.recipe import ConceptRecipe
from featshard.pipelines.execution.ray_session import ray_session
from featshard.pipelines.paths import PathLike, user_path
from featshard.pipelines.reporting import Reporter
from featshard.pipelines.run_features import concept_recipe, require_features, require_images
from featshard.pipelines.training import fine_tuning, run_setup
from featshard.pipelines.training.options import Options
from featshard.pipelines.training.worker import TrainingJob
from featshard.pipelines.viewing.photo_files import refuse_changed_photographs
from featshard.store import FeatshardError, FeatureStore
from featshard.store.wording import counted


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
    model: str | ModelConfig | FamilyConfig | None = None,
    init: PathLike | None = None,
    splits: PathLike | None = None,
    feature_set: str | None = None,
    size: Size | None = None,
    schedule: Schedule | None = None,
    xe_epochs: int | None = None,
    scst_epochs: int | None = None,
    lr: float | None = None,
    scst_lr: float | None = None,
    batch_size: int | None = None,
    min_count: int | None = None,
    baseline: Baseline | None = None,
    seed: int | None = None,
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
    `init` is a trained run to fine-tune, which is left as it is.
    """
    started, reporter = time.monotonic(), reporter or Reporter()
    resources = Resources(device, precision, workers, address)
    options = Options(
        model=model,
        size=size,
        feature_set=feature_set,
        min_count=min_count,
        seed=seed,
        schedule=schedule,
        xe_epochs=xe_epochs,
        scst_epochs=scst_epochs,
        lr=lr,
        scst_lr=scst_lr,
        batch_size=batch_size,
        baseline=baseline,
        # Trying the card would leave this process's context on it, beside a worker's.
        on_fast_hardware=device != "cpu"
        and bool(address or (torch.cuda.device_count() if workers else gpu.try_gpu().device)),
    )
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
    if min(len(dataset.split("train")), len(dataset.split("val"))) < 2:
        raise FeatshardError(f"{captions}: training needs at least two training and two validation images.")
    with run_setup.claimed(folder) as existing:
        if not (existing or allow_changed):
            refuse_changed_photographs(features, (image.id for image in dataset.images))
        if existing and init is not None:
            fine_tuning.check_origin(existing, user_path(init))
        first = None if existing or init is None else Run.open(user_path(init))
        current = Run(folder, _describe(features, dataset, options, existing, first))
        dataset = _begin(current, features, dataset, existing, first, reporter)
        job = TrainingJob(current, features, dataset.split("train"), dataset.split("val"), resources)
        if workers or address:
            with ray_session(address):
                from featshard.pipelines.training.on_ray import train_on_ray

                train_on_ray(job, reporter)
        else:
            job.work(Team(), reporter.progress, reporter.message)
    history = read_position(folder / run_folder.CHECKPOINT).history
    return TrainingReport(max(reversed(history), key=lambda epoch: epoch.cider), history, time.monotonic() - started)


def _describe(
    store: FeatureStore, dataset: Dataset, options: Options, existing: Run | None, first: Run | None
) -> RunDescription:
    earlier, train_images = existing or first, len(dataset.split("train"))
    size = options.size_for(earlier, train_images)
    model = options.model_for(earlier, size, run_setup.offered_features(store, options.feature_set, earlier))
    if existing:
        return run_setup.resumed(existing, store, dataset, model, options)
    schedule = options.new_schedule(model, first, train_images)
    if first:
        return fine_tuning.describe_fine_tuning(first, store, dataset, model, schedule, options)
    seed = options.seed or 0
    description = run_setup.describe_run(store, dataset, model, schedule, seed, options.feature_set, options.min_count)
    return replace(description, size=size)


def _begin(
    run: Run, store: FeatureStore, dataset: Dataset, existing: Run | None, first: Run | None, reporter: Reporter
) -> Dataset:
    """The last checks, and then the folder's files. Gives the images to train and validate on."""
    description, earlier = run.description, existing or first
    trained_on = {store.image(image.id).digest for image in dataset.split("train")}
    if earlier and description.origin:
        seen = fine_tuning.learned_from(earlier, store)
        dataset, trained_on = fine_tuning.without_seen(dataset, store, seen, reporter), trained_on | seen
    ids = [image.id for image in dataset.images if image.split != "test"]
    concepts = initial = None
    if earlier:  # whose folder has the concept detector
        require_features(Run(earlier.folder, description), store, ids)
    else:
        for version in description.features.values():
            require_images(store, version, ids)
        if "concepts" in description.features:
            concepts = ConceptRecipe.of_store(store.snapshot, description.features["concepts"].group)
        if concepts:
            run_setup.refuse_leaks(store, dataset, concepts)
    if first:
        concepts, initial = concept_recipe(first), grown_model(first, description, dataset.word_counts("train"))
    if not existing:
        reporter.message(_plan(description, first))
    run_setup.begin_run(run, dataset, trained_on, concepts, initial)
    return dataset


def _plan(run: RunDescription, first: Run | None) -> str:
    if first:
        new_words = counted(len(run.words) - len(first.description.words), "new word")
        subject = f"Fine-tuning {run.model.name} from {first.folder}, with {new_words}"
    else:
        with torch.device("meta"):
            millions = sum(each.numel() for each in run.model.build(run.inputs).parameters()) / 1e6
        groups = ", ".join(version.group for version in run.features.values())
        subject = f"Training {run.model.name} (size {run.size}, {millions:.1f} million parameters) on {groups}"
    xe = run.schedule.xe
    return (
        f"{subject}: {counted(xe.epochs, 'epoch')} of cross-entropy at a learning rate of {xe.learning_rate:g}, "
        f"then {run.schedule.scst.epochs or 'none'} of self-critical training."
    )
