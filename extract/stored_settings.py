"""From stored versions back to the settings that make more of them."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from featshard.extract.concepts.recipe import ConceptRecipe
from featshard.extract.recipe import BACKBONE_GROUPS, DETECTOR_GROUPS, Recipe, make_recipe
from featshard.extract.settings import ModelSettings, MovedWeights
from featshard.store.errors import ConflictError, FeatshardError
from featshard.store.layout.versions import Version, describe_differences


def why_not_extractable(version: Version) -> str | None:
    """How a version was made, if a photograph alone cannot make it."""
    if version.keyed_by_boxes:
        return "at given boxes"
    return None if version.models else "by another tool and imported"


def settings_of(versions: Mapping[str, Version], moved: MovedWeights, owner: object) -> ModelSettings:
    """`owner` is the store or run that has the versions, for messages."""
    settings = ModelSettings(features=tuple(versions))
    for group, version in versions.items():
        if made := why_not_extractable(version):
            raise FeatshardError(f"The {group} of {owner} were made {made}, so it cannot make them for a photograph.")
        if group in DETECTOR_GROUPS:
            settings = _with_detector(settings, version.models["detector"], version.recipe["detector"])
        if group in BACKBONE_GROUPS:
            origin = version.models["backbone"]
            local = Path(origin) if Path(origin).is_absolute() else None
            settings = replace(settings, backbone=version.models.get("timm name", origin), backbone_weights=local)
    return replace(
        settings,
        detector_weights=moved.detector or settings.detector_weights,
        backbone_weights=moved.backbone or settings.backbone_weights,
    )


def recipe_of(
    versions: Mapping[str, Version], moved: MovedWeights, owner: object, concepts: ConceptRecipe | None = None
) -> Recipe:
    """With the models on this machine, which must make exactly these versions."""
    extracted = {group: each for group, each in versions.items() if not (concepts and group == "concepts")}
    extracted |= concepts.description.inputs if concepts else {}
    recipe = make_recipe(replace(settings_of(extracted, moved, owner), features=tuple(versions)), concepts)
    for group, version in versions.items():
        if lines := describe_differences(version.recipe, recipe.versions[group].recipe, "there", "here"):
            raise ConflictError(f"The models here do not make the {group} of {owner}:{lines}")
    return recipe


def _with_detector(settings: ModelSettings, origin: str, recipe: Mapping[str, Any]) -> ModelSettings:
    if Path(origin).is_absolute():
        kind = "detr" if recipe["model"] == "detr" else "frcnn"
        settings = replace(settings, detector=kind, detector_weights=Path(origin))
    else:
        settings = replace(settings, detector=origin)
    if sides := re.match(r"([1-9]\d*)/(\d+)", recipe["resize"]):
        settings = replace(settings, detector_size=(int(sides[1]), int(sides[2])), selection=recipe["selection"])
    return settings
