"""Turns what the user wants captioned into images in a store. New photographs are extracted first, by
the recipe that the run's features had."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest

from featshard.captioner.data.image_finder import ImageFinder
from featshard.captioner.run_folder import Run
from featshard.extract.recipe import make_recipe
from featshard.extract.settings import MovedWeights
from featshard.extract.stored_settings import settings_of
from featshard.pipelines.extraction.job import extract
from featshard.pipelines.extraction.scanning import printable, scan
from featshard.pipelines.run_features import RunFeatures, check_same_recipe, stored_versions
from featshard.store import FeatshardError, FeatureStore
from featshard.store.snapshot import Failure
from featshard.store.wording import examples


def extract_for_runs(
    runs: Sequence[Run], source: Path, work: Path, moved: MovedWeights, **options: Any
) -> tuple[Path, list[str], list[Failure]]:
    """The store, made in the folder `work`; the ids of the source's present images; and the failed inputs."""
    versions = {group: version for run in runs for group, version in stored_versions(run).items()}
    settings = settings_of(versions, moved, runs[0].folder)
    made = make_recipe(settings).versions
    for run in runs:
        for group, version in stored_versions(run).items():
            check_same_recipe(run, version, made[group], "the models here")
    arguments = {name: value for name, value in asdict(settings).items() if name != "given_boxes"}
    # Named after its job, so that what another, interrupted job left there is not taken for it.
    job = [printable(str(source.absolute())), *(version.id for version in versions.values())]
    store = work / f"{xxh3_64_hexdigest(repr(job).encode())}.store"
    failures = extract(source, store, **arguments, **options).failures
    present = {file.id for file in scan([source], None)}.difference(failure.id for failure in failures)
    return store, sorted(present.intersection(FeatureStore.open(store).ids())), failures


def images_to_caption(
    runs: Sequence[Run], store: FeatureStore, available: list[str], split: str | None, images: Sequence[str]
) -> list[str]:
    features = [RunFeatures(run, store) for run in runs]
    if images:
        ids = list(dict.fromkeys(store.image(name).id for name in images))
    elif split:
        wanted, finder = runs[0].splits()[split], ImageFinder(available, store.location)
        found = {name: finder.find(name, runs[0].folder) for name in wanted}
        if missing := [name for name, image in found.items() if image is None]:
            raise FeatshardError(
                f"{len(missing):,} images of the run's {split} split are not here: {examples(missing)}."
            )
        ids = list(dict.fromkeys(filter(None, found.values())))
    else:
        ids = available
    for each in features:
        each.require(ids)
    return ids
