"""The kinds of image that a program can hand to a loaded captioner."""

import io
import os
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile
from torch import Tensor

from featshard.extract.images import FORMATS, ImageError, as_viewed
from featshard.pipelines.extraction.scanning import printable
from featshard.pipelines.paths import user_path

Picture = str | int | os.PathLike[str] | bytes | io.IOBase | Image.Image | NDArray[Any] | Tensor
_CHANNELS = (1, 3, 4)


class Photograph(NamedTuple):
    name: str
    content: str | bytes | Image.Image  # a path, a file's bytes, or upright sRGB pixels


def is_batch(images: object) -> bool:
    if isinstance(images, np.ndarray | Tensor):
        return images.ndim == 4 or (images.ndim == 1 and isinstance(images, np.ndarray) and images.dtype.kind in "OU")
    is_one = isinstance(images, str | bytes | bytearray | memoryview) or hasattr(images, "read")
    return isinstance(images, Iterable) and not is_one


def as_photograph(image: object, index: int) -> Photograph:
    """It shares nothing with `image`, which the caller may use again, as for a film's next frame."""
    if isinstance(image, str | os.PathLike):
        return Photograph(printable(os.fsdecode(image)), str(user_path(image)))
    names = (getattr(image, each, None) for each in ("filename", "name"))
    name = printable(next((os.fsdecode(x) for x in names if isinstance(x, str | bytes) and x), f"image {index}"))
    if isinstance(image, Tensor):
        image = (image.detach().float() if image.is_floating_point() else image).cpu().numpy()
    if isinstance(image, np.ndarray):
        image = _from_array(image, name)
    if isinstance(image, bytes | bytearray | memoryview):
        return Photograph(name, bytes(image))
    try:
        if isinstance(image, Image.Image):
            return Photograph(name, _file_behind(image) or _own_pixels(image))
        if hasattr(image, "read"):
            return Photograph(name, _read_whole(image))
    except ImageError as error:
        raise ImageError(f"{name}: {error}.") from None
    raise ImageError(
        f"{name} is of type {type(image).__name__}. Give a path, a file's bytes, a PIL image or an array; "
        "or a stored image's id, with store=."
    )


def _own_pixels(image: Image.Image) -> Image.Image:
    return image.copy() if (viewed := as_viewed(image)) is image else viewed


def _read_whole(file: Any) -> bytes:
    """From its start, as Pillow does: one that was just written is at its end."""
    with suppress(AttributeError, OSError, ValueError):  # it may be a stream
        file.seek(0)
    try:
        return bytes(memoryview(file.read()))
    except (UnicodeError, TypeError):
        raise ImageError('it is open as text; open it with "rb"') from None
    except (OSError, ValueError) as error:
        raise ImageError(f"cannot be read: {error}") from None


def _file_behind(image: Image.Image) -> bytes | None:
    """Of an image that was opened and not yet decoded. Its bytes then give just what a store would hold."""
    if not isinstance(image, ImageFile.ImageFile) or image.format not in (*FORMATS, "MPO"):
        return None
    if not (image.tile and image.fp) or image.fp.closed or image.decoderconfig or image.tell():
        return None
    return _read_whole(image.fp)


def _from_array(pixels: NDArray[Any], name: str) -> Image.Image:
    if pixels.ndim == 3 and pixels.shape[2] not in _CHANNELS and pixels.shape[0] in _CHANNELS:
        pixels = pixels.transpose(1, 2, 0)
    if not pixels.size or not (pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in _CHANNELS)):
        raise ImageError(f"{name} has the shape {pixels.shape}. Give height × width, with 1, 3 or 4 channels.")
    if pixels.dtype.kind == "f" and 0 <= pixels.min() <= pixels.max() <= 1:
        pixels = (pixels * 255).round().astype(np.uint8)
    if pixels.dtype != np.uint8:
        values = f" from {pixels.min():g} to {pixels.max():g}" if pixels.dtype.kind in "fiu" else ""
        raise ImageError(
            f"{name} holds {pixels.dtype} values{values}. Give uint8, or floats from 0 to 1 that are not normalised."
        )
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
