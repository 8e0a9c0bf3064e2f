"""Loads detectron2's two kinds of checkpoint, strictly and without running code from them."""

from pathlib import Path

import torch
from torch import Tensor, nn

from featshard.extract.checkpoints import read_tensors, report_misfit
from featshard.extract.old_checkpoints import ArraysOnly
from featshard.extract.weights import WeightsError

# Heads that we do not run, and values that the configuration supplies but some checkpoints repeat.
IGNORED = ("roi_heads.mask_head", "roi_heads.keypoint_head", "cell_anchors", "pixel_mean", "pixel_std")


def load_checkpoint(model: nn.Module, path: Path) -> None:
    tensors = _read_model_zoo_pickle(path) if path.suffix == ".pkl" else read_tensors(path)
    tensors = {name: tensor for name, tensor in tensors.items() if not any(part in name for part in IGNORED)}
    expected = model.state_dict()
    misshapen = [name for name, tensor in tensors.items() if expected.get(name, tensor).shape != tensor.shape]
    report_misfit(path, "the configuration", {"of another shape": misshapen})
    # detectron2's layers fill in what its older checkpoints lack, so they get to say what is missing.
    missing, unexpected = model.load_state_dict(tensors, strict=False)
    report_misfit(path, "the configuration", {"missing": missing, "unexpected": unexpected})


def _read_model_zoo_pickle(path: Path) -> dict[str, Tensor]:
    try:
        with path.open("rb") as file:
            arrays = ArraysOnly(file).load()["model"]
        return {name: torch.tensor(array) for name, array in arrays.items()}
    except Exception as error:  # a damaged pickle can raise anything
        raise WeightsError(f"{path} is damaged, or is not a model zoo file of plain arrays: {error}") from error
