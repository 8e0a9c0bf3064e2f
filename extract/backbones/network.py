"""Runs any backbone, and finds the grid in its output."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from featshard.compute.runtime import Runtime
from featshard.extract.backbones.backbone import Backbone, Encode, Measured
from featshard.extract.backbones.preprocessing import Preprocessing
from featshard.extract.producer import Made, Photo
from featshard.extract.weights import WeightsError, first_line

CPU = Runtime(torch.device("cpu"), torch.float32)
OWN_CODE = "Wrap it in a function of your own, and give that as --backbone package.module:function."


class BackboneNetwork:
    def __init__(self, encode: Encode, preprocessing: Preprocessing, runtime: Runtime) -> None:
        self._encode, self._preprocessing, self._runtime = encode, preprocessing, runtime

    def prepare(self, photo: Photo) -> NDArray[np.uint8]:
        return self._preprocessing(photo)

    def __call__(self, inputs: Sequence[NDArray[np.uint8]], needed: object = ()) -> list[Made]:
        outputs = self._encode(normalised(self._runtime.upload(list(inputs)), self._preprocessing))
        grids, wholes = (each.half().cpu().numpy() for each in outputs)
        return [{"grid": {"features": a}, "global": {"features": b}} for a, b in zip(grids, wholes, strict=True)]


def normalised(pixels: Tensor, preprocessing: Preprocessing) -> Tensor:
    """From 8-bit (batch, height, width, 3) to (batch, 3, height, width)."""
    mean, std = (torch.tensor(each, device=pixels.device) * 255 for each in (preprocessing.mean, preprocessing.std))
    return pixels.float().sub_(mean).div_(std).permute(0, 3, 1, 2)


def in_precision(encode: Encode, runtime: Runtime) -> Encode:
    """For a network that runs as its library wrote it. Sums and norms stay in float32."""

    def run(pixels: Tensor) -> tuple[Tensor, Tensor]:
        if runtime.dtype == torch.float32:
            return encode(pixels)
        with torch.autocast(runtime.device.type, runtime.dtype):
            return encode(pixels)

    return run


def as_grid(features: Tensor, pixels: Tensor) -> Tensor:
    """From maps (batch, channels, rows, columns), from vectors, or from tokens that class tokens may precede."""
    if features.dim() != 3:
        return features.permute(0, 2, 3, 1) if features.dim() == 4 else features[:, None, None]
    height, width = pixels.shape[2:]
    rows = math.isqrt(features.shape[1] * height // width)
    columns = rows * width // height
    return features[:, -rows * columns :].reshape(len(features), rows, columns, -1)


def trial_picture() -> Image.Image:
    """Of a size that a crop divides unevenly, and with enough detail to show a shift of one pixel."""
    blocks = np.random.default_rng(0).integers(0, 256, (40, 60, 3), np.uint8)
    return Image.fromarray(blocks).resize((517, 333), Image.Resampling.BICUBIC)


def trial_pixels(preprocessing: Preprocessing) -> Tensor:
    return normalised(torch.tensor(preprocessing(Photo(trial_picture())))[None], preprocessing)


def check_preprocessing(ours: Preprocessing, theirs: Callable[[Image.Image], Any], origin: str) -> Preprocessing:
    """Against the library's own, which may do more than resize, crop and normalise."""
    expected = theirs(trial_picture())
    is_inside = min(ours.window(trial_picture().size)) >= 0
    if not is_inside or expected.shape != (found := trial_pixels(ours)[0]).shape:
        raise WeightsError(f"{origin} pads its pictures or cuts them into pieces. {OWN_CODE}")
    if ((found - expected).abs().mean(dim=(1, 2)) * torch.tensor(ours.std)).max() > 1 / 255:
        raise WeightsError(f"{origin} does more to its pictures than resize, crop and normalise them. {OWN_CODE}")
    return ours


def measure_backbone(backbone: Backbone) -> Measured:
    preprocessing = backbone.own_preprocessing()
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        encode, pixels = backbone.build(CPU), trial_pixels(preprocessing)
        try:
            (grid, whole), (again, _) = encode(pixels), encode(pixels)
        except Exception as error:  # the model's own code may raise anything
            raise WeightsError(f"{backbone.origin} cannot encode a picture: {first_line(error)}") from error
    if not torch.allclose(grid, again, rtol=1e-3, atol=1e-3, equal_nan=True):
        raise WeightsError(f"{backbone.origin} gives other features each time for the same picture. {OWN_CODE}")
    return Measured(preprocessing, tuple(grid.shape[1:]), tuple(whole.shape[1:]))
