"""From the user's settings to the models that they mean and the version of each group. Loads no model."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from featshard.extract.backbones.resnet import GRID_SIDE, BackboneRecipe, backbone_recipe
from featshard.extract.concepts.recipe import ConceptRecipe
from featshard.extract.detectors.detection import DetectorRecipe
from featshard.extract.detectors.detectron.spec import detectron_recipe
from featshard.extract.detectors.detr.spec import detr_recipe
from featshard.extract.detectors.frcnn.spec import REPOSITORY as FRCNN_REPOSITORY
from featshard.extract.detectors.frcnn.spec import frcnn_recipe
from featshard.extract.settings import GROUPS, PRESETS, SELECTIONS, ModelSettings
from featshard.store.errors import ConflictError, FeatshardError
from featshard.store.layout.manifest import least_exact
from featshard.store.layout.versions import UNLABELLED, VARIABLE, Field, Version, describe_differences, scored_ids

if TYPE_CHECKING:
    from featshard.compute.runtime import Runtime

DETECTOR_GROUPS = frozenset({"regions", "concepts"})
BACKBONE_GROUPS = frozenset({"grid", "global"})
CONCEPTS_KEPT = 20
SMALLEST_INPUT, LARGEST_INPUT = 32, 4000


@dataclass(frozen=True)
class Recipe:
    versions: dict[str, Version]
    detector: DetectorRecipe | None
    backbone: BackboneRecipe | None
    concepts: ConceptRecipe | None = None  # without one, concepts come from the detector's class scores

    def made_from(self, groups: Collection[str]) -> set[str]:
        """The networks' outputs that these groups need."""
        if self.concepts and "concepts" in groups:
            return {*groups, *self.concepts.description.inputs} - {"concepts"}
        return set(groups)

    def precision(self, group: str, runtime: "Runtime") -> str:
        return least_exact(
            self.detector.precision(runtime) if self.detector and each in DETECTOR_GROUPS else runtime.precision
            for each in self.made_from([group])
        )

    def only(self, groups: Collection[str]) -> "Recipe":
        """Without the networks that these groups do not need."""
        return Recipe(
            {group: version for group, version in self.versions.items() if group in groups},
            self.detector if DETECTOR_GROUPS & self.made_from(groups) else None,
            self.backbone if BACKBONE_GROUPS & self.made_from(groups) else None,
            self.concepts if "concepts" in groups else None,
        )


def make_recipe(settings: ModelSettings, concepts: ConceptRecipe | None = None) -> Recipe:
    """With trained `concepts`, the recipe also has the versions that they are made from."""
    if concepts and "concepts" in settings.features:
        features = {*settings.features, *concepts.description.inputs} - {"concepts"}
        recipe = make_recipe(replace(settings, features=tuple(features)))
        for group, theirs in concepts.description.inputs.items():
            if lines := describe_differences(theirs.recipe, recipe.versions[group].recipe, "there", "now"):
                raise ConflictError(f"The store's concept detector was trained on {group} of another recipe:{lines}")
        return replace(recipe, versions=recipe.versions | {"concepts": concepts.version()}, concepts=concepts)
    if settings.preset not in PRESETS:
        raise FeatshardError(f"There is no preset {settings.preset!r}; choose from {', '.join(PRESETS)}.")
    if not settings.features or not set(settings.features) <= set(GROUPS):
        raise FeatshardError(f"features is {list(settings.features)}; choose from {', '.join(GROUPS)}.")
    preset = PRESETS[settings.preset]
    versions: dict[str, Version] = {}
    detector, backbone = None, None
    if DETECTOR_GROUPS.intersection(settings.features):
        detector = _detector_recipe(settings.detector or preset.detector, settings)
        versions |= _detector_versions(detector)
    elif settings.given_boxes:
        raise FeatshardError("--boxes needs regions or concepts among --features.")
    if BACKBONE_GROUPS.intersection(settings.features):
        backbone = backbone_recipe(settings.backbone or preset.backbone, settings.backbone_weights)
        versions |= _backbone_versions(backbone)
    return Recipe({group: versions[group] for group in GROUPS if group in settings.features}, detector, backbone)


def _detector_recipe(name: str, settings: ModelSettings) -> DetectorRecipe:
    _check_two_stage_options(settings)
    if name in ("frcnn", FRCNN_REPOSITORY):
        return frcnn_recipe(settings)
    if name.startswith("detectron2:"):
        return detectron_recipe(name.removeprefix("detectron2:"), settings)
    name = PRESETS["compact"].detector if name == "detr" else name
    if "/" not in name:
        raise FeatshardError(
            f"There is no detector {name!r}. Give frcnn, detr, detectron2:CONFIG or a DETR on the Hub."
        )
    if settings.selection or settings.detector_size or settings.given_boxes:
        raise FeatshardError("--selection, --detector-size and --boxes need a Faster R-CNN, and the detector is DETR.")
    return detr_recipe(name, settings.detector_weights)


def _check_two_stage_options(settings: ModelSettings) -> None:
    if settings.selection and settings.selection not in SELECTIONS:
        raise FeatshardError(f"selection is {settings.selection!r}; choose from {', '.join(SELECTIONS)}.")
    if settings.selection and settings.given_boxes:
        raise FeatshardError("--selection has nothing to choose from with --boxes: every given box is kept.")
    if (size := settings.detector_size) and not SMALLEST_INPUT <= size[0] <= size[1] <= LARGEST_INPUT:
        raise FeatshardError(f"--detector-size needs {SMALLEST_INPUT} ≤ short side ≤ long side ≤ {LARGEST_INPUT}.")


def _detector_versions(detector: DetectorRecipe) -> dict[str, Version]:
    recipe, models = {"detector": detector.settings()}, {"detector": detector.origin}
    fields = [
        Field("features", "float16", (VARIABLE, detector.channels)),
        Field("boxes", "float32", (VARIABLE, 4)),
        *scored_ids("labels", "label_scores"),
    ]
    names = {"labels": detector.labels}
    if detector.attributes:
        fields += scored_ids("attributes", "attribute_scores")
        names["attributes"] = detector.attributes
    concepts = {"method": "noisy-OR over the regions' class scores", "kept": CONCEPTS_KEPT, **recipe}
    words = [label for label in detector.labels if label != UNLABELLED]
    return {
        "regions": Version("regions", recipe, tuple(fields), names, models, detector.takes_boxes),
        "concepts": Version(
            "concepts", concepts, scored_ids("words", "scores"), {"words": words}, models, detector.takes_boxes
        ),
    }


def _backbone_versions(backbone: BackboneRecipe) -> dict[str, Version]:
    recipe, models = {"backbone": backbone.settings()}, {"backbone": backbone.origin}
    if not backbone.weights.repository:
        models["timm name"] = backbone.name
    grid = Field("features", "float16", (GRID_SIDE, GRID_SIDE, backbone.channels), sparse=True)
    mean = Field("features", "float16", (backbone.channels,))
    return {
        "grid": Version("grid", recipe, (grid,), models=models),
        "global": Version("global", recipe, (mean,), models=models),
    }
