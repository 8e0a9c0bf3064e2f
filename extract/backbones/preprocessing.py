"""How an encoder wants its pictures: resized, perhaps cropped to their centre, and normalised."""

from collections.abc import Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from featshard.extract.producer import Corners, Photo


class Preprocessing(msgspec.Struct, frozen=True, kw_only=True):
    size: tuple[int, int]  # the width and height that the network gets
    mean: Sequence[float]  # of red, green and blue, on a scale from 0 to 1
    std: Sequence[float]
    resample: int = int(Image.Resampling.BICUBIC)
    resize: tuple[int, int] | int | None = None  # first to this size or short side, and then crop to `size`
    rounds_crop: bool = True  # torchvision rounds the crop's offset, and transformers rounds it down

    def __call__(self, photo: Photo) -> NDArray[np.uint8]:
        """Only the cropped part is resized, or a long thin picture would grow to gigabytes."""
        width, height = photo.image.size
        left, top, right, bottom = self.window(photo.image.size)
        part = left * width, top * height, right * width, bottom * height
        return photo.resized(self.size, self.resample, part if self.resize else None)

    def window(self, size: tuple[int, int]) -> Corners:
        """The part of a picture of this size that the network sees, in the unit square."""
        resized = self.resize or self.size
        if isinstance(resized, int):
            resized = int(resized * size[0] / min(size)), int(resized * size[1] / min(size))
        (width, height), (kept_width, kept_height) = resized, self.size
        margins = (width - kept_width) / 2, (height - kept_height) / 2
        left, top = (round(each) if self.rounds_crop else int(each) for each in margins)
        return left / width, top / height, (left + kept_width) / width, (top + kept_height) / height
