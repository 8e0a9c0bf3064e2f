"""Describes a run from a store and a data set, and claims its folder."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from featshard.captioner import run_folder
from featshard.captioner.config import FamilyConfig, Inputs, Offered, Schedule
from featshard.captioner.data import SPLITS, Dataset, Vocabulary, split_words
from featshard.captioner.features import check_fields, features_field
from featshard.captioner.models.protocol import Captioner
from featshard.captioner.run_folder import Run, RunDescription
from featshard.captioner.training.checkpoint import read_position, save_weights
from featshard.captioner.training.stages import with_allowed_changes
from featshard.extract.concepts.recipe import NOUN, PARTS_OF_SPEECH, ConceptRecipe
from featshard.pipelines.training.options import Options
from featshard.store import FeatshardError, FeatureStore
from featshard.store.files import write_atomically
from featshard.store.layout.versions import Version, describe_differences, group_name
from featshard.store.locks import exclusively
from featshard.store.presence import exists, is_file
from featshard.store.wording import examples

LOCK = ".lock"


def offered_features(store: FeatureStore, feature_set: str | None, earlier: Run | None) -> Offered:
    of_set = {
        each.kind: each
        for each in map(store.version, store.groups())
        if each.group == group_name(feature_set, each.kind)
    }
    versions = earlier.description.features if earlier else of_set
    regions = versions.get("regions")
    adds = "grid" in versions and regions and regions.has_field("boxes") and "pooled_from" not in regions.recipe
    return Offered(tuple(versions), bool(adds))


def dataset_for(folder: Path, store: FeatureStore, load: Callable[..., Dataset]) -> Dataset:
    """A run of version 0.1 goes on with its data as that version read and split it."""
    dataset = load()
    if is_file(folder / run_folder.DESCRIPTION):
        stored = Run.open(folder).description.data_sha256
        if data_digest(store, dataset) != stored and data_digest(store, first := load(first_rules=True)) == stored:
            remark = (
                "This run keeps the splits and captions that version 0.1 gave it. A new run would differ in copies "
                "that lie in several splits, in flagged captions, or in text without spaces."
            )
            return dataclasses.replace(first, remarks=(*first.remarks, remark))
    return dataset


def describe_run(
    store: FeatureStore,
    dataset: Dataset,
    model: FamilyConfig,
    schedule: Schedule,
    seed: int,
    feature_set: str | None = None,
    min_count: int | None = None,
) -> RunDescription:
    vocabulary = dataset.vocabulary(min_count)
    features = {kind: store.version(group_name(feature_set, kind)) for kind in model.groups}
    check_fields(model, features, store.location)
    rows, columns = features_field(features["grid"]).shape[:2] if "grid" in features else (0, 0)
    inputs = Inputs(
        tokens=len(vocabulary),
        channels={kind: features_field(each).shape[-1] for kind, each in features.items() if kind != "concepts"},
        labels=len(store.names(features["regions"].id, "labels")) if "labels" in model.reads else 0,
        grid_shape=(rows, columns),
        concept_rows=_concept_rows(store, features["concepts"], vocabulary) if "concepts" in features else [],
    )
    return RunDescription(
        model=model,
        schedule=schedule,
        seed=seed,
        data_sha256=data_digest(store, dataset),
        inputs=inputs,
        words=list(vocabulary.words),
        min_count=min_count or dataset.min_count(),
        features=features,
    )


def refuse_leaks(store: FeatureStore, dataset: Dataset, concepts: ConceptRecipe) -> None:
    learned_from = concepts.learned_from()
    held_out = [image.id for image in dataset.images if image.split != "train"]
    held_out += dataset.report.copies_of_held_out  # an imported copy has a digest of its own
    if leaked := [image for image in held_out if store.image(image).digest in learned_from]:
        raise FeatshardError(
            f"The concept detector of {store.location} learned from the captions of {len(leaked):,} of these "
            f"validation and test images ({examples(leaked)}). Run `featshard train-concepts` with the same splits."
        )


@contextmanager
def claimed(folder: Path) -> Iterator[Run | None]:
    """Lock a run's folder. Gives the run that is there already, if any."""
    if is_file(folder):
        raise FeatshardError(f"{folder} is a file. A run is a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    names = {path.name for path in folder.iterdir()}
    if not names & {run_folder.DESCRIPTION, LOCK} and any(not name.startswith(".") for name in names):
        raise FeatshardError(f"{folder} holds other files. Give a new or empty folder for the run.")
    with exclusively(folder / LOCK, f"Another job is training {folder}."):
        for draft in folder.glob(".*.draft"):
            if is_file(draft):  # a folder is that of an output, such as captions, that the user keeps here
                draft.unlink()
        yield Run.open(folder) if exists(folder / run_folder.DESCRIPTION) else None


def begin_run(
    run: Run, dataset: Dataset, trained_on: set[bytes], concepts: ConceptRecipe | None, initial: Captioner | None
) -> None:
    """The description comes last: it makes the folder a run."""
    splits = {split: [image.id for image in dataset.split(split)] for split in SPLITS}
    write_atomically(run.folder / run_folder.SPLITS, msgspec.json.encode(splits))
    write_atomically(run.folder / run_folder.TRAINED_ON, msgspec.json.encode({"contents": sorted(trained_on)}))
    if concepts:
        write_atomically(run.folder / run_folder.CONCEPT_DETECTOR, concepts.file.here().read_bytes())
    if initial:
        save_weights(run.folder / run_folder.INITIAL_WEIGHTS, initial)
    write_atomically(run.folder / run_folder.DESCRIPTION, msgspec.json.encode(run.description))


def resumed(
    existing: Run, store: FeatureStore, dataset: Dataset, model: FamilyConfig, options: Options
) -> RunDescription:
    """What goes on in a folder that holds a run. It keeps its features if the store has newer ones, and takes
    some changes to its schedule. Any other difference is refused."""
    stored, checkpoint = existing.description, existing.folder / run_folder.CHECKPOINT
    if exists(existing.folder / run_folder.WEIGHTS) and not exists(checkpoint):
        raise FeatshardError(
            f"{existing.folder} holds a trained run without its {run_folder.CHECKPOINT}. Give a new folder. "
            "With --init, it starts from this run's weights."
        )
    schedule = options.resumed_schedule(existing, len(dataset.split("train")))
    stored = with_allowed_changes(stored, read_position(checkpoint), schedule)
    settings: dict[str, tuple[object, object]] = {
        "model": (stored.model, model),
        "schedule": (stored.schedule, schedule),
        "images and captions": (stored.data_sha256, data_digest(store, dataset)),
        "--seed": (stored.seed, options.seed),
        "--set": (next(iter(stored.features.values())).feature_set, options.feature_set),
        "--min-count": (stored.min_count, options.min_count),
    }
    given = {name: msgspec.to_builtins(pair) for name, pair in settings.items() if pair[1] is not None}
    there, now = ({name: pair[side] for name, pair in given.items()} for side in (0, 1))
    if lines := describe_differences(there, now, "there", "now"):
        raise FeatshardError(
            f"{existing.folder} holds another run:{lines}\nResume it with its own settings, or give a new folder. "
            "With --init, the new one starts from this run's weights."
        )
    return stored


def data_digest(store: FeatureStore, dataset: Dataset) -> str:
    digest = hashlib.sha256()
    for image in dataset.images:
        digest.update(store.image(image.id).digest + msgspec.json.encode([image.split, image.captions]))
    return digest.hexdigest()


def _concept_rows(store: FeatureStore, concepts: Version, vocabulary: Vocabulary) -> list[int]:
    """A class such as "dining table" shares the embedding of its last word."""
    names = store.names(concepts.id, "words")
    rows, unused = [], len(vocabulary)
    for words, part in zip(split_words(names), concepts.names.get(PARTS_OF_SPEECH, [NOUN] * len(names)), strict=True):
        row = vocabulary.ids.get(words[-1] if words else "", unused) if part == NOUN else -1
        unused += row == unused
        rows.append(row)
    return rows
