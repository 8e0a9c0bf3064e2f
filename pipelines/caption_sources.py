"""Turns what the user wants captioned into images in a store. New photographs are extracted first, by
the recipe that the run's features had."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest

from featshard.captioner.data.image_finder import ImageFinder
from featshard.captioner.data.wording import examples
from featshard.captioner.run_folder import Run
from featshard.extract.recipe import BACKBONE_GROUPS, DETECTOR_GROUPS, make_recipe
from featshard.extract.settings import ModelSettings
from featshard.pipelines.extraction import extract
from featshard.pipelines.run_features import RunFeatures, check_same_recipe, stored_versions
from featshard.pipelines.scanning import printable, scan
from featshard.store import FeatshardError, FeatureStore
from featshard.store.snapshot import Failure
from featshard.store.versions import Version


def extract_for_runs(
    runs: Sequence[Run], source: Path, work: Path, weights: Mapping[str, Path | None], **options: Any
) -> tuple[Path, list[str], list[Failure]]:
    """The store, made in the folder `work`; the ids of the source's present images; and the failed inputs.
    `weights` are the user's options for weights that have moved since training."""
    versions = {group: version for run in runs for group, version in stored_versions(run).items()}
    settings = _settings_of(runs[0], versions)
    settings = replace(settings, **{option: path for option, path in weights.items() if path})  # type: ignore[arg-type]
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
        wanted, finder = runs[0].splits()[split], ImageFinder(available, store.path)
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


def _settings_of(run: Run, versions: Mapping[str, Version]) -> ModelSettings:
    settings = ModelSettings(features=tuple(versions))
    for group, version in versions.items():
        if not version.models or version.keyed_by_boxes:
            made = "at given boxes" if version.keyed_by_boxes else "by another tool and imported"
            raise FeatshardError(
                f"{run.folder} was trained on {group} made {made}, so it cannot make them for a photograph."
            )
        if group in DETECTOR_GROUPS:
            settings = _with_detector(settings, version.models["detector"], version.recipe["detector"])
        if group in BACKBONE_GROUPS:
            origin = version.models["backbone"]
            local = Path(origin) if Path(origin).is_absolute() else None
            settings = replace(settings, backbone=version.models.get("timm name", origin), backbone_weights=local)
    return settings


def _with_detector(settings: ModelSettings, origin: str, recipe: Mapping[str, Any]) -> ModelSettings:
    if Path(origin).is_absolute():
        settings = replace(
            settings, detector="detr" if recipe["model"] == "detr" else "frcnn", detector_weights=Path(origin)
        )
    else:
        settings = replace(settings, detector=origin)
    if sides := re.match(r"([1-9]\d*)/(\d+)", recipe["resize"]):
        settings = replace(settings, detector_size=(int(sides[1]), int(sides[2])), selection=recipe["selection"])
    return settings
