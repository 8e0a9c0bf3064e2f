"""Reads a detectron2 configuration and finds its weights and class names."""

import hashlib
import json
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from featshard.extract.detectors.detector import OPTION, Detect, Detector, TwoStageSpec
from featshard.extract.detectors.label_lists import OBJECTS_FILE, read_labels
from featshard.extract.images import DECODING
from featshard.extract.producer import Producer, Resolve
from featshard.extract.weights import ModelFile, ModelSource, WeightsError
from featshard.store.presence import exists, is_file

if TYPE_CHECKING:
    from featshard.compute.runtime import Runtime

PREFIX = "detectron2:"
BOX_HEADS = ("Res5ROIHeads", "StandardROIHeads")
HOW_TO_INSTALL = """detectron2 is not installed, and PyPI does not have it. conda-forge does:
  micromamba create -n featshard -c conda-forge python=3.12 detectron2 pip
Then install featshard into that environment with pip."""


class DetectronSpec(TwoStageSpec, frozen=True, kw_only=True, tag="detectron2"):
    """Its name ends in a YAML file, or in a model zoo name such as COCO-Detection/faster_rcnn_R_50_C4_1x.yaml."""

    @classmethod
    def claim(cls, name: str, weights: str | None) -> Self | None:
        if not name.startswith(PREFIX):
            return None
        path = Path(name.removeprefix(PREFIX)).expanduser()
        return cls(name=f"{PREFIX}{path.absolute()}" if exists(path) else name, weights=weights)

    def producer(self, resolve: Resolve) -> Producer:
        return DetectronDetector(self)


class DetectronDetector(Detector):
    def __init__(self, spec: DetectronSpec) -> None:
        _require_detectron2()
        self.spec, self.origin, self.selection, self.takes_boxes = spec, spec.name, spec.selection, spec.given_boxes
        # With its bases merged in, so that workers need none of its files.
        self.config = config = _read_config(name := spec.name.removeprefix(PREFIX))
        if spec.size:
            config.INPUT.MIN_SIZE_TEST, config.INPUT.MAX_SIZE_TEST = spec.size
        self.weights = _weights(name, spec.weights)
        self.labels, head = _labels(config, self.weights.path.parent / OBJECTS_FILE), config.MODEL.ROI_BOX_HEAD
        if config.MODEL.ROI_HEADS.NAME == "Res5ROIHeads":
            self.channels = config.MODEL.RESNETS.RES2_OUT_CHANNELS * 8
        else:
            self.channels = head.FC_DIM if head.NUM_FC else head.CONV_DIM

    def identity(self) -> dict[str, Any]:
        """Its sentences are part of released version ids, so they can never be reworded."""
        inputs = self.config.INPUT
        return {
            "model": f"detectron2 {self.config.MODEL.BACKBONE.NAME}, {self.config.MODEL.ROI_HEADS.NAME}",
            "sha256": self.weights.sha256,
            "config_sha256": hashlib.sha256(json.dumps(self.config.MODEL, sort_keys=True).encode()).hexdigest(),
            "decoding": DECODING,
            "resize": f"{inputs.MIN_SIZE_TEST}/{inputs.MAX_SIZE_TEST}, Pillow bilinear, {inputs.FORMAT}",
            "selection": "given boxes" if self.takes_boxes else self.selection,
        }

    def precision(self, runtime: "Runtime") -> str:
        return "float32"

    def build(self, runtime: "Runtime") -> Detect:
        _require_detectron2()
        from featshard.extract.detectors.detectron.network import DetectronNetwork

        return DetectronNetwork(self, runtime)


def _require_detectron2() -> None:
    if find_spec("detectron2") is None:
        raise WeightsError(HOW_TO_INSTALL)


def _read_config(name: str) -> Any:
    from detectron2 import model_zoo
    from detectron2.config import get_cfg
    from detectron2.utils.file_io import PathManager

    PathManager.set_logging(False)  # its telemetry, which prints a traceback when it fails
    if not name.endswith((".yaml", ".yml")):
        raise WeightsError(f"detectron2:{name}: give a YAML file, or a model zoo name that ends in .yaml.")
    config = get_cfg()
    try:
        path = name if exists(Path(name)) else model_zoo.get_config_file(name)
        config.merge_from_file(path, allow_unsafe=False)
    except Exception as error:  # YAML's errors, and yacs's assertions
        raise WeightsError(f"Cannot read the detectron2 configuration {name}: {error}") from error
    model = config.MODEL
    if model.META_ARCHITECTURE != "GeneralizedRCNN" or model.ROI_HEADS.NAME not in BOX_HEADS or model.LOAD_PROPOSALS:
        raise WeightsError(f"{name} is not a Faster R-CNN with its own proposals and {' or '.join(BOX_HEADS)}.")
    model.merge_from_list(["WEIGHTS", "", "DEVICE", "cpu", "MASK_ON", False, "KEYPOINT_ON", False])
    return config


def _weights(config_name: str, local: str | None) -> ModelFile:
    """Never the configuration's MODEL.WEIGHTS, which names the weights that training began from."""
    if local is not None:
        if is_file(Path(local)):
            return ModelFile.at(Path(local))
        return ModelSource(config_name, local, OPTION).file("model_final.pth", "model_final.pkl")
    if exists(Path(config_name)):
        raise WeightsError(f"Give the weights that were trained with {config_name}: {OPTION} FILE.")
    from detectron2 import model_zoo
    from detectron2.utils.file_io import PathManager

    try:
        return ModelFile.at(Path(PathManager.get_local_path(model_zoo.get_checkpoint_url(config_name))))
    except (OSError, RuntimeError) as error:
        source = ModelSource(config_name, None, OPTION)
        raise source.unavailable(f"Cannot download the model zoo's weights for {config_name}: {error}") from error


def _labels(config: Any, list_file: Path) -> list[str]:
    """From a list beside the weights, or else from the data set that the model was trained on."""
    from detectron2.data import MetadataCatalog

    count = config.MODEL.ROI_HEADS.NUM_CLASSES
    if exists(list_file):
        return read_labels(list_file, count)
    for dataset in config.DATASETS.TRAIN:
        if len(names := MetadataCatalog.get(dataset).get("thing_classes", ())) == count:
            return list(names)
    return [f"class {index}" for index in range(count)]
