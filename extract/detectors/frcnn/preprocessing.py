"""A photograph as the network was trained to see it."""

import math

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from featshard.extract.detectors.frcnn.spec import BGR_MEAN


def input_size(width: int, height: int, short_side: int, long_side: int) -> tuple[int, int]:
    """(height, width) with the short side at `short_side`, unless the long one would then pass `long_side`."""
    scale = short_side / min(width, height)
    sides = (short_side, width * scale) if height < width else (height * scale, short_side)
    shrink = min(1, long_side / max(sides))
    return max(1, math.floor(sides[0] * shrink + 0.5)), max(1, math.floor(sides[1] * shrink + 0.5))


def network_input(image: Image.Image, short_side: int, long_side: int) -> Tensor:
    """(1, 3, height, width): blue, green, red on the 0–255 scale, less the mean. Resized as floats and
    without antialiasing, one colour at a time so that a huge photograph needs a third of the memory."""
    size = input_size(*image.size, short_side, long_side)
    planes = []
    for colour, mean in zip("BGR", BGR_MEAN, strict=True):
        plane = torch.from_numpy(np.array(image.getchannel(colour))).float()
        planes.append(functional.interpolate(plane[None, None], size, mode="bilinear", align_corners=False) - mean)
    return torch.cat(planes, dim=1)
