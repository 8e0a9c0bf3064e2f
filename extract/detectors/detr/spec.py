"""Identifies a DETR model and how its guesses become regions, without loading it."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

from msgspec.structs import replace

from featshard.extract.backbones.preprocessing import Preprocessing
from featshard.extract.backbones.resnet import SQUARE_RESIZE, SQUARE_SIDE
from featshard.extract.detectors.detector import OPTION, Detect, Detector, DetectorSpec
from featshard.extract.images import DECODING
from featshard.extract.producer import Producer, Resolve
from featshard.extract.settings import DETR
from featshard.extract.weights import WEIGHTS_FILE_NAMES, ModelSource, WeightsError
from featshard.store.layout.versions import UNLABELLED
from featshard.store.presence import exists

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


class DetrSpec(DetectorSpec, frozen=True, kw_only=True, tag="detr"):
    lends_boxes: ClassVar[bool] = True

    @classmethod
    def claim(cls, name: str, weights: str | None) -> Self | None:
        return cls(name=DETR if name == "detr" else name, weights=weights) if name == "detr" or "/" in name else None

    def producer(self, resolve: Resolve) -> Producer:
        return DetrDetector(self)


class DetrDetector(Detector):
    channels, selection = RESNET_CHANNELS, DetrSelection()

    def __init__(self, spec: DetrSpec) -> None:
        source = ModelSource(spec.name, spec.weights, OPTION, spec.revision)
        self.origin, self.config = str(source), source.file("config.json")
        config = self.config.json()
        if config.get("model_type") != "detr" or "id2label" not in config:
            raise WeightsError(f"{source} is not a DETR detector: see model_type and id2label in {self.config.path}.")
        processor: dict[str, Any] = dict(PROCESSOR_DEFAULTS)
        if source.folder is None or exists(source.folder / "preprocessor_config.json"):
            processor |= source.file("preprocessor_config.json").json()
        size = SQUARE_SIDE, SQUARE_SIDE
        self.preprocessing = Preprocessing(size=size, mean=processor["image_mean"], std=processor["image_std"])
        self.labels = [*(name for _, name in sorted(config["id2label"].items(), key=lambda x: int(x[0]))), UNLABELLED]
        self.weights = source.file(*WEIGHTS_FILE_NAMES)
        self.spec = replace(spec, revision=source.revision)

    def identity(self) -> dict[str, Any]:
        """Its sentences are part of released version ids, so they can never be reworded."""
        return {
            "model": "detr",
            "sha256": self.weights.sha256,
            "config_sha256": self.config.sha256,
            "decoding": DECODING,
            "resize": SQUARE_RESIZE,
            "mean": self.preprocessing.mean,
            "std": self.preprocessing.std,
            "selection": asdict(self.selection),
            "features": "area-weighted mean over the last stage of DETR's own backbone",
        }

    def build(self, runtime: "Runtime") -> Detect:
        from featshard.extract.detectors.detr.network import Detr

        return Detr(self, runtime)
