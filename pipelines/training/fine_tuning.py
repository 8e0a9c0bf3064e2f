"""Describes a run that starts from another, and keeps the images that one learned from out of its scores."""

import dataclasses
from collections.abc import Set
from pathlib import Path

import msgspec
from msgspec.structs import replace

from featshard.captioner.config import FamilyConfig, Schedule
from featshard.captioner.data import Dataset, Vocabulary
from featshard.captioner.run_folder import Origin, Run, RunDescription
from featshard.captioner.training.fine_tuning import grown_inputs
from featshard.extract.weights import file_sha256
from featshard.pipelines.reporting import Reporter
from featshard.pipelines.run_features import check_same_recipe, concept_recipe
from featshard.pipelines.training.options import Options
from featshard.pipelines.training.run_setup import data_digest
from featshard.store import FeatshardError, FeatureStore, NotFoundError
from featshard.store.layout.versions import IMPORTED, Version, describe_differences, group_name
from featshard.store.wording import examples

ENOUGH_FOR_VALIDATION = 50


def describe_fine_tuning(
    first: Run, store: FeatureStore, dataset: Dataset, model: FamilyConfig, schedule: Schedule, options: Options
) -> RunDescription:
    old = first.description
    there, now = ({"model": msgspec.to_builtins(replace(each, dropout=0))} for each in (old.model, model))
    if lines := describe_differences(there, now, "there", "now"):
        raise FeatshardError(
            f"{first.folder} holds another model:{lines}\nWith --init, leave out --model and --size: it supplies both."
        )
    frequent = Vocabulary.from_counts(dataset.word_counts("train"), options.min_count or dataset.min_count())
    known = first.vocabulary().ids
    new_words = [word for word in frequent.words if word not in known]
    features = dict(old.features)
    for kind, version in old.features.items():
        if not (kind == "concepts" and concept_recipe(first)):  # the run brings its own detector
            features[kind] = _counterpart(first, version, store, options.feature_set)
    return RunDescription(
        model=model,
        size=old.size,
        schedule=schedule,
        seed=options.seed or 0,
        data_sha256=data_digest(store, dataset),
        inputs=grown_inputs(old.inputs, len(new_words)),
        words=[*old.words, *new_words],
        min_count=options.min_count or dataset.min_count(),
        features=features,
        origin=Origin(str(first.folder), file_sha256(first.weights())),
    )


def check_origin(existing: Run, init: Path) -> None:
    """The first run may since have been deleted, moved or trained further."""
    if init.resolve() == existing.folder.resolve():
        raise FeatshardError(
            f"--init trains into a new folder, so give -o another than {init}. To give that run itself more epochs, "
            "leave out --init and raise --xe-epochs or --scst-epochs."
        )
    origin = existing.description.origin
    if not origin or (
        Path(origin.folder).resolve() != init.resolve() and file_sha256(Run.open(init).weights()) != origin.sha256
    ):
        raise FeatshardError(
            f"{existing.folder} holds another run, which did not start from {init}. Give a new folder."
        )


def learned_from(run: Run, store: FeatureStore) -> set[bytes]:
    """The contents of all that the run was trained on. Runs of version 0.1 kept only their images' ids, and
    an imported image gets another content when it is linked to its photograph."""
    contents = run.trained_on()
    if contents is None or any(IMPORTED in version.recipe for version in run.description.features.values()):
        stored = {*store.ids(), *store.old_ids()}.intersection(run.splits()["train"])
        contents = {store.image(image).digest for image in stored}.union(contents or ())
    concepts = concept_recipe(run)
    return contents.union(concepts.learned_from() if concepts else ())


def without_seen(dataset: Dataset, store: FeatureStore, seen: Set[bytes], reporter: Reporter) -> Dataset:
    """Such images would flatter the scores, and favour the epochs that remember them best."""
    left_out = set()
    for name, images in (("Validation", dataset.split("val")), ("Test", dataset.split("test"))):
        if not (known := [image.id for image in images if store.image(image.id).digest in seen]):
            continue
        if name == "Validation" and len(images) - len(known) < min(max(len(images) / 2, 2), ENOUGH_FOR_VALIDATION):
            reporter.message(
                f"The first run was trained on {len(known):,} of the {len(images):,} validation images. Too few "
                "others remain, so all are used, and validation scores are higher than new images will get."
            )
        else:
            left_out.update(known)
            reporter.message(
                f"{name} images that the first run trained on: {len(known):,} left out ({examples(known)})."
            )
    kept = tuple(image for image in dataset.images if image.id not in left_out)
    return dataclasses.replace(dataset, images=kept)


def _counterpart(first: Run, version: Version, store: FeatureStore, feature_set: str | None) -> Version:
    """The store's version of the same recipe, which may be in a set of another name, or no longer current."""
    wanted = replace(version, group=group_name(feature_set or version.feature_set, version.kind))
    try:
        return store.version(wanted.id)
    except NotFoundError:
        check_same_recipe(first, wanted, store.version(wanted.group), store.location)
        raise
