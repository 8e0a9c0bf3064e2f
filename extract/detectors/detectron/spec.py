"""Reads a detectron2 configuration and finds its weights and class names."""

import hashlib
import json
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from featshard.extract.detectors.detection import Detector, DetectorRecipe
from featshard.extract.detectors.label_lists import OBJECTS_FILE, read_labels
from featshard.extract.images import DECODING
from featshard.extract.settings import ModelSettings, Selection
from featshard.extract.weights import ModelFile, ModelSource, WeightsError

if TYPE_CHECKING:
    from featshard.compute.runtime import Runtime

OPTION = "--detector-weights"
BOX_HEADS = ("Res5ROIHeads", "StandardROIHeads")
HOW_TO_INSTALL = """detectron2 is not installed, and PyPI does not have it. conda-forge does:
  micromamba create -n featshard -c conda-forge python=3.12 detectron2 pip
Then install featshard into that environment with pip."""


@dataclass(frozen=True, kw_only=True)
class DetectronRecipe(DetectorRecipe):
    config: Any  # with its bases merged in, so that workers need none of its files
    weights: ModelFile
    selection: Selection

    def settings(self) -> dict[str, Any]:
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

    def load(self, runtime: "Runtime") -> Detector:
        _require_detectron2()
        from featshard.extract.detectors.detectron.network import DetectronDetector

        return DetectronDetector(self, runtime)


def detectron_recipe(config_name: str, settings: ModelSettings) -> DetectronRecipe:
    """`config_name` is a YAML file, or a model zoo name such as COCO-Detection/faster_rcnn_R_50_C4_1x.yaml."""
    _require_detectron2()
    config = _read_config(config_name)
    if settings.detector_size:
        config.INPUT.MIN_SIZE_TEST, config.INPUT.MAX_SIZE_TEST = settings.detector_size
    weights = _weights(config_name, settings.detector_weights)
    model = config.MODEL
    if model.ROI_HEADS.NAME == "Res5ROIHeads":
        channels = model.RESNETS.RES2_OUT_CHANNELS * 8
    else:
        channels = model.ROI_BOX_HEAD.FC_DIM if model.ROI_BOX_HEAD.NUM_FC else model.ROI_BOX_HEAD.CONV_DIM
    return DetectronRecipe(
        origin=f"detectron2:{config_name}",
        channels=channels,
        labels=_labels(config, weights.path.parent / OBJECTS_FILE),
        takes_boxes=settings.given_boxes,
        config=config,
        weights=weights,
        selection=settings.selection or "nms",
    )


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
        path = name if Path(name).exists() else model_zoo.get_config_file(name)
        config.merge_from_file(path, allow_unsafe=False)
    except Exception as error:  # YAML's errors, and yacs's assertions
        raise WeightsError(f"Cannot read the detectron2 configuration {name}: {error}") from error
    model = config.MODEL
    if model.META_ARCHITECTURE != "GeneralizedRCNN" or model.ROI_HEADS.NAME not in BOX_HEADS or model.LOAD_PROPOSALS:
        raise WeightsError(f"{name} is not a Faster R-CNN with its own proposals and {' or '.join(BOX_HEADS)}.")
    model.merge_from_list(["WEIGHTS", "", "DEVICE", "cpu", "MASK_ON", False, "KEYPOINT_ON", False])
    return config


def _weights(config_name: str, local: Path | None) -> ModelFile:
    """Never the configuration's MODEL.WEIGHTS, which names the weights that training began from."""
    if local is not None:
        if local.is_file():
            return ModelFile.at(local)
        return ModelSource(config_name, local, OPTION).file("model_final.pth", "model_final.pkl")
    if Path(config_name).exists():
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
    if list_file.exists():
        return read_labels(list_file, count)
    for dataset in config.DATASETS.TRAIN:
        if len(names := MetadataCatalog.get(dataset).get("thing_classes", ())) == count:
            return list(names)
    return [f"class {index}" for index in range(count)]
