"""Turns what the user wants captioned into images in a store. New photographs are extracted first, by
the recipe that the run's features had."""

from collections.abc import Sequence
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from featshard.captioner.run_folder import Run
from featshard.compute.resources import Resources
from featshard.extract.recipe import Existing, recipe_of
from featshard.extract.settings import MovedWeights
from featshard.pipelines.extraction.job import extract_by_recipe, find_images
from featshard.pipelines.extraction.scanning import printable
from featshard.pipelines.reporting import Reporter
from featshard.pipelines.run_features import RunFeatures, check_same_recipe, stored_versions
from featshard.store import FeatshardError, FeatureStore
from featshard.store.layout.versions import Version
from featshard.store.names import NameFinder
from featshard.store.snapshot import Failure
from featshard.store.wording import examples


def extract_for_runs(
    runs: Sequence[Run], source: Path, work: Path, moved: MovedWeights, resources: Resources, reporter: Reporter
) -> tuple[Path, list[str], list[Failure]]:
    """The store, made in the folder `work`; the ids of the source's present images; and the failed inputs."""
    versions: dict[str, Version] = {}
    for run in runs:
        for version in stored_versions(run).values():
            check_same_recipe(run, version, versions.setdefault(version.group, version), "the other runs")
    files, recipe = find_images([source], None), recipe_of(Existing(runs[0].folder, list(versions.values())), moved)
    # Named after its job, so that what another, interrupted job left there is not taken for it.
    job = [printable(str(source.absolute())), *(version.id for version in versions.values())]
    store = work / f"{xxh3_64_hexdigest(repr(job).encode())}.store"
    failures = extract_by_recipe(recipe, [source], files, store, resources, reporter).failures
    present = {file.id for file in files}.difference(failure.id for failure in failures)
    return store, sorted(present.intersection(FeatureStore.open(store).ids())), failures


def images_to_caption(
    runs: Sequence[Run],
    store: FeatureStore,
    available: list[str],
    split: str | None,
    images: Sequence[str],
    ignore_folders: bool,
) -> list[str]:
    features = [RunFeatures(run, store) for run in runs]
    if images:
        ids = list(dict.fromkeys(store.image(name).id for name in images))
    elif split:
        wanted = runs[0].splits()[split]
        finder = NameFinder(available, store.location, ignore_folders=ignore_folders, old_ids=store.old_ids())
        matches = finder.match(wanted, runs[0].folder)
        if missing := sorted(set(wanted).difference(*matches.values())):
            raise FeatshardError(
                f"{len(missing):,} images of the run's {split} split are not here: {examples(missing)}."
                + finder.folder_advice(missing)
            )
        ids = list(matches)
    else:
        ids = available
    for each in features:
        each.require(ids)
    return ids
