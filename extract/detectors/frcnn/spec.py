"""Identifies the detector's weights, labels and settings, without loading it."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.request import urlopen

from featshard.extract.detectors.detection import Detector, DetectorRecipe
from featshard.extract.detectors.label_lists import OBJECTS_FILE, read_labels
from featshard.extract.images import DECODING
from featshard.extract.settings import PRESETS, ModelSettings, Selection
from featshard.extract.weights import ModelFile, ModelSource, file_sha256
from featshard.store.files import write_atomically

if TYPE_CHECKING:
    from featshard.compute.runtime import Runtime

REPOSITORY = PRESETS["paper"].detector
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
LABELS_SHA256 = {
    OBJECTS_FILE: "d985096938db111f585a311ff0a2ee9092fbc325c3a619ac9622e57e5389722f",
    ATTRIBUTES_FILE: "19981b5a288f284c576545a21de78634f1a78c26b6949f7acf12b924739fdc66",
}
DOWNLOAD_SECONDS = 15


@dataclass(frozen=True, kw_only=True)
class FrcnnRecipe(DetectorRecipe):
    weights: ModelFile
    size: tuple[int, int]
    selection: Selection

    def settings(self) -> dict[str, Any]:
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

    def load(self, runtime: "Runtime") -> Detector:
        from featshard.extract.detectors.frcnn.network import FasterRcnn

        return FasterRcnn(self, runtime)


def frcnn_recipe(settings: ModelSettings) -> FrcnnRecipe:
    source = ModelSource(REPOSITORY, settings.detector_weights, "--detector-weights")
    return FrcnnRecipe(
        weights=source.file("pytorch_model.bin", "model.safetensors"),
        origin=str(source),
        channels=CHANNELS,
        labels=read_labels(_label_file(source, OBJECTS_FILE), OBJECTS),
        attributes=read_labels(_label_file(source, ATTRIBUTES_FILE), ATTRIBUTES),
        takes_boxes=settings.given_boxes,
        size=settings.detector_size or TRAINED_SIZE,
        selection=settings.selection or "nms",
    )


def _label_file(source: ModelSource, name: str) -> Path:
    """From the user's folder if it is there. The Hub's repository has no labels, so otherwise from the
    authors' own, through the Hub's cache of such extras."""
    if source.folder and (source.folder / name).exists():
        return source.folder / name
    from huggingface_hub import cached_assets_path, is_offline_mode

    path = cached_assets_path("featshard", "visual-genome") / name
    if path.exists() and file_sha256(path) == LABELS_SHA256[name]:
        return path
    url = f"{LABELS_URL}/{name}"
    try:
        if is_offline_mode():
            raise OSError("HF_HUB_OFFLINE is set")
        with urlopen(url, timeout=DOWNLOAD_SECONDS) as response:
            content = response.read()
        if hashlib.sha256(content).hexdigest() != LABELS_SHA256[name]:
            raise OSError("its SHA-256 is not the expected one")
    except OSError as error:
        absent = f"{source.folder} has no {name}. " if source.folder else ""
        raise source.unavailable(f"{absent}Cannot download {url}: {error}") from error
    write_atomically(path, content)
    return path
