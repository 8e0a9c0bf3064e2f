"""Identifies a DETR model and how its guesses become regions, without loading it."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from featshard.extract.backbones.resnet import SQUARE_RESIZE
from featshard.extract.detectors.detection import Detector, DetectorRecipe
from featshard.extract.images import DECODING
from featshard.extract.weights import WEIGHTS_FILE_NAMES, ModelFile, ModelSource, WeightsError
from featshard.store.layout.versions import UNLABELLED

if TYPE_CHECKING:
    from featshard.compute.runtime import Runtime

RESNET_CHANNELS = 2048
# What transformers' DetrImageProcessor uses for a model that was saved without one.
PROCESSOR_DEFAULTS = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}


@dataclass(frozen=True)
class DetrSelection:
    count: int = 36
    max_detections: int = 31  # leaves room for the whole picture and its quarters
    min_score: float = 0.05
    same_label_iou: float = 0.5
    any_label_iou: float = 0.9
    finest_tiling: int = 5


@dataclass(frozen=True, kw_only=True)
class DetrRecipe(DetectorRecipe):
    weights: ModelFile
    config: ModelFile
    mean: tuple[float, ...]
    std: tuple[float, ...]
    selection: DetrSelection

    def settings(self) -> dict[str, Any]:
        return {
            "model": "detr",
            "sha256": self.weights.sha256,
            "config_sha256": self.config.sha256,
            "decoding": DECODING,
            "resize": SQUARE_RESIZE,
            "mean": self.mean,
            "std": self.std,
            "selection": asdict(self.selection),
            "features": "area-weighted mean over the last stage of DETR's own backbone",
        }

    def load(self, runtime: "Runtime") -> Detector:
        from featshard.extract.detectors.detr.network import Detr

        return Detr(self, runtime)


def detr_recipe(repository: str, folder: Path | None) -> DetrRecipe:
    source = ModelSource(repository, folder, "--detector-weights")
    config_file = source.file("config.json")
    config = config_file.json()
    if config.get("model_type") != "detr" or "id2label" not in config:
        raise WeightsError(f"{source} is not a DETR detector: see model_type and id2label in {config_file.path}.")
    processor: dict[str, Any] = dict(PROCESSOR_DEFAULTS)
    if folder is None or (folder / "preprocessor_config.json").exists():
        processor |= source.file("preprocessor_config.json").json()
    labels = [name for _, name in sorted(config["id2label"].items(), key=lambda pair: int(pair[0]))]
    return DetrRecipe(
        origin=str(source),
        channels=RESNET_CHANNELS,
        labels=[*labels, UNLABELLED],
        weights=source.file(*WEIGHTS_FILE_NAMES),
        config=config_file,
        mean=tuple(processor["image_mean"]),
        std=tuple(processor["image_std"]),
        selection=DetrSelection(),
    )
