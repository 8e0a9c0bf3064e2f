"""Brings samples of more than 8 bits down to 8. Such files rarely say which value is white: a 12-bit camera
writes 16-bit PNG, and a float TIFF may hold metres. Pillow's own conversion leaves them black or white."""

import io
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile

from featshard.store.errors import FeatshardError

WHITES = (255, 1023, 4095, 16383, 65535)
LEAST_CONTRAST = 0.2  # of the range up to white; a picture with less is stretched
FAR_ABOVE = 8  # times the range of all other samples
SAMPLED = 4_000_000
GDAL_NO_DATA = 42113
# Pillow keeps the high byte of 16-bit colour. Told that the bytes are in the other order, it keeps the low one.
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if np.little_endian else "L"}


def to_8_bits(image: Image.Image, data: bytes) -> Image.Image:
    """`image` was loaded from `data`."""
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        return _grey(image)
    if image.format in ("PNG", "TIFF") and image.mode in ("RGB", "RGBA"):
        return _colour(image, data)
    return image


def _grey(image: Image.Image) -> Image.Image:
    samples, tags = np.asarray(image), getattr(image, "tag_v2", {})
    values = samples.astype(np.float32)
    with suppress(KeyError, ValueError), np.errstate(over="ignore"):
        values[values == np.float32(tags[GDAL_NO_DATA])] = np.nan
    if image.format == "PPM" and image.mode == "I":  # it names its white, which Pillow has stretched to 16 bits
        black, white = 0.0, 65535.0
    elif tags.get(ExifTags.Base.BitsPerSample) == (12,):
        black, white = 0, 4095
    else:
        black, white = _black_and_white(values, (1, *WHITES) if image.mode == "F" else WHITES)
    grey = _scaled(values, black, white)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # zero is white; Pillow inverts only 8 bits
        grey = 255 - grey
    if (transparent := image.info.get("transparency")) is not None:
        grey[samples == transparent] = 255
    return Image.fromarray(grey)


def _colour(image: Image.Image, data: bytes) -> Image.Image:
    with Image.open(io.BytesIO(data), formats=[str(image.format)]) as again:
        if not _ask_for_low_bytes(again):
            return image
        samples = np.asarray(image).astype(np.uint16) << 8
        if again.tile[0].codec_name == "libtiff" and again.getexif().get(ExifTags.Base.PlanarConfiguration) == 2:
            if samples.max() <= WHITES[-2]:  # here Pillow gives the high bytes, whatever it is asked for
                raise FeatshardError("its 16-bit colour planes cannot be read in full; save it interleaved, or as PNG")
            return image
        has_one_colour = again.tile[0].args == "RGBA"
        samples |= np.asarray(again)[..., [1, 1, 1, 3] if has_one_colour else slice(None)]
    black, white = _black_and_white(samples[..., :3], WHITES)
    if (black, white) == (0, WHITES[-1]):
        return image
    bands = [_scaled(samples[..., band].astype(np.float32), black, white) for band in range(3)]
    if image.mode == "RGBA":
        opaque = next(each for each in WHITES if each >= max(white, samples[..., 3].max().item()))
        bands.append(_scaled(samples[..., 3].astype(np.float32), 0, opaque))
    return Image.fromarray(np.dstack(bands))


def _ask_for_low_bytes(image: ImageFile.ImageFile) -> bool:
    """False if the file has only 8 bits."""
    for index, tile in enumerate(image.tile):
        mode, *others = tile.args if isinstance(tile.args, tuple) else [tile.args]
        if not isinstance(mode, str) or mode[-4:-1] != ";16":
            return False
        mode = "RGBA" if mode == "LA;16B" else mode[:-1] + _OTHER_ORDER[mode[-1]]  # grey and alpha: all four bytes
        image.tile[index] = tile._replace(args=(mode, *others) if others else mode)
    return True


def _black_and_white(samples: NDArray[Any], whites: tuple[int, ...]) -> tuple[float, float]:
    step = 1 + int((samples.size / SAMPLED) ** 0.5)
    levels = np.unique(samples[::step, ::step]).astype(np.float64)
    levels = levels[np.isfinite(levels)]
    if not len(levels):
        return 0, 1
    if levels[0] >= 0 and levels[-1] <= WHITES[-1] and not all((levels % each).any() for each in (256, 257)):
        return 0, WHITES[-1]  # widened from 8 bits, however dark it is
    # A value far from all others, such as -9999, marks where there is no data.
    while len(levels) > 1 and levels[0] < 0 and levels[1] - levels[0] > levels[-1] - levels[1]:
        levels = levels[1:]
    if len(levels) > 2 and levels[-1] - levels[-2] > FAR_ABOVE * (levels[-2] - levels[0]):
        levels = levels[:-1]
    lowest, highest = float(levels[0]), float(levels[-1])
    white = next((each for each in whites if highest <= each), highest)
    return (lowest, highest) if lowest < 0 or 0 < highest - lowest < LEAST_CONTRAST * white else (0, white)


def _scaled(values: NDArray[np.float32], black: float, white: float) -> NDArray[np.uint8]:
    """Overwrites `values`."""
    np.nan_to_num(values, copy=False, nan=black).clip(black, white, out=values)
    values -= black
    values *= 255 / ((white - black) or 1)
    return values.round(out=values).astype(np.uint8)
