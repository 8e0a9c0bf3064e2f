"""Loads detectron2's two kinds of checkpoint, strictly and without running code from them."""

import pickle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from featshard.extract.checkpoints import read_tensors, report_misfit
from featshard.extract.weights import WeightsError

# Heads that we do not run, and values that the configuration supplies but some checkpoints repeat.
IGNORED = ("roi_heads.mask_head", "roi_heads.keypoint_head", "cell_anchors", "pixel_mean", "pixel_std")
ARRAY_PARTS = {
    ("collections", "OrderedDict"),
    ("_codecs", "encode"),
    ("numpy", "dtype"),
    ("numpy", "ndarray"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "scalar"),
    ("numpy._core.numeric", "_frombuffer"),
}


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core", "numpy._core")
        if (module, name) not in ARRAY_PARTS:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}")
        return super().find_class(module, name)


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
            arrays = _ArraysOnly(file, encoding="latin1").load()["model"]
        return {name: torch.tensor(array) for name, array in arrays.items()}
    except Exception as error:  # a damaged pickle can raise anything
        raise WeightsError(f"{path} is damaged, or is not a model zoo file of plain arrays: {error}") from error
