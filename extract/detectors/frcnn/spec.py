"""Identifies the detector's weights, labels and settings, without loading it."""

from typing import TYPE_CHECKING, Any, Self

from featshard.extract.detectors.detector import OPTION, Detect, Detector, TwoStageSpec
from featshard.extract.detectors.label_lists import OBJECTS_FILE, read_labels
from featshard.extract.download import Download
from featshard.extract.images import DECODING
from featshard.extract.producer import Producer, Resolve
from featshard.extract.weights import ModelFile, ModelSource, WeightsError
from featshard.store.presence import exists

if TYPE_CHECKING:
    from featshard.compute.runtime import Runtime

PUBLISHED_NAME = "unc-nlp/frcnn-vg-finetuned"
OBJECTS = 1600
ATTRIBUTES = 400
CHANNELS = 2048
BGR_MEAN = (102.9801, 115.9465, 122.7717)
TRAINED_SIZE = (600, 1000)
ATTRIBUTES_FILE = "attributes_vocab.txt"
LABELS_URL = (
    "https://raw.githubusercontent.com/peteanderson80/bottom-up-attention/"
    "514e561b7179be38f7f93ada102cdf98a5e32c72/data/genome/1600-400-20"
)
WEIGHTS_FILE = "pytorch_model.bin"
DOWNLOADS = {
    WEIGHTS_FILE: Download(
        f"https://s3.amazonaws.com/models.huggingface.co/bert/{PUBLISHED_NAME}/{WEIGHTS_FILE}",
        "d3bf8ad74828a244a95d85e17a842cc0ac75419a53e4e81ee68386f192bb24c5",
    ),
    OBJECTS_FILE: Download(
        f"{LABELS_URL}/{OBJECTS_FILE}", "d985096938db111f585a311ff0a2ee9092fbc325c3a619ac9622e57e5389722f"
    ),
    ATTRIBUTES_FILE: Download(
        f"{LABELS_URL}/{ATTRIBUTES_FILE}", "19981b5a288f284c576545a21de78634f1a78c26b6949f7acf12b924739fdc66"
    ),
}


class FrcnnSpec(TwoStageSpec, frozen=True, kw_only=True, tag="frcnn"):
    @classmethod
    def claim(cls, name: str, weights: str | None) -> Self | None:
        return cls(name="frcnn", weights=weights) if name in ("frcnn", PUBLISHED_NAME) else None

    def producer(self, resolve: Resolve) -> Producer:
        return FrcnnDetector(self)


class FrcnnDetector(Detector):
    channels = CHANNELS

    def __init__(self, spec: FrcnnSpec) -> None:
        source = ModelSource(PUBLISHED_NAME, spec.weights, OPTION)
        self.spec, self.origin = spec, str(source)
        self.size, self.selection, self.takes_boxes = spec.size or TRAINED_SIZE, spec.selection, spec.given_boxes
        self.weights = source.file(WEIGHTS_FILE, "model.safetensors") if spec.weights else _file(source, WEIGHTS_FILE)
        self.labels = read_labels(_file(source, OBJECTS_FILE).path, OBJECTS)
        self.attributes = read_labels(_file(source, ATTRIBUTES_FILE).path, ATTRIBUTES)

    def identity(self) -> dict[str, Any]:
        """Its sentences are part of released version ids, so they can never be reworded."""
        return {
            "model": "faster-rcnn R101-C4, bottom-up attention",
            "sha256": self.weights.sha256,
            "decoding": DECODING,
            "resize": f"{self.size[0]}/{self.size[1]}, bilinear on floats",
            "mean_bgr": BGR_MEAN,
            "selection": "given boxes" if self.takes_boxes else self.selection,
        }

    def screens(self, runtime: "Runtime") -> bool:
        return runtime.saves_arithmetic and not self.takes_boxes

    def precision(self, runtime: "Runtime") -> str:
        """Screened regions must not pass for those that --precision float32 gives."""
        return "screened float32" if self.screens(runtime) and runtime.precision == "float32" else runtime.precision

    def build(self, runtime: "Runtime") -> Detect:
        from featshard.extract.detectors.frcnn.network import FasterRcnn

        return FasterRcnn(self, runtime)


def _file(source: ModelSource, name: str) -> ModelFile:
    """From the user's folder if it is there, or else from its authors."""
    if source.folder and exists(source.folder / name):
        return source.file(name)
    try:
        return DOWNLOADS[name].file()
    except WeightsError as error:
        raise source.unavailable(f"{source.folder} has no {name}. {error}" if source.folder else error) from error
