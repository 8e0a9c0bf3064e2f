"""Any image file as upright 8-bit sRGB: what a viewer would show."""

import io
import os
import stat
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from featshard.compute.resources import ran_out_of_memory
from featshard.extract.colour import to_srgb
from featshard.extract.jpeg_ending import with_end_marker
from featshard.extract.sample_range import to_8_bits
from featshard.store.errors import FeatshardError

pillow_heif.register_heif_opener()

DECODING = "exif-upright, first frame, alpha on white"  # part of every recipe
MAX_PIXELS = 250_000_000
MAX_FILE_BYTES = 1 << 30
LARGE_PIXELS = 30_000_000
DECODER_BYTES_PER_PIXEL = 8  # the most that one needs beside the picture
NO_MEMORY = "too little memory is free for it; the file may well be sound"
# Not every format that Pillow knows: it hands some, such as EPS, to other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "HEIF", "JPEG2000", "PPM")
READABLE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".gif", ".tif", ".tiff", ".bmp"}
    | {".avif", ".avifs", ".heic", ".heif", ".hif", ".jp2", ".j2k", ".ppm", ".pgm", ".pbm", ".pnm"}
)
# Most camera raw files are TIFFs whose first page is a thumbnail, which must not pass for the photograph.
UNREADABLE_SUFFIXES = frozenset(
    {".arw", ".cr2", ".cr3", ".dng", ".nef", ".nrw", ".orf", ".pef", ".raf", ".rw2", ".srw", ".jxl"}
)

# Pillow's own limit would refuse photographs from 200-megapixel phones; ours is checked in `decoded`.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
# It would also refuse a PNG for a colour profile or a text of over 1 MB. Their sum stays limited.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)
warnings.filterwarnings("ignore", module=r"PIL\.(TiffImagePlugin|JpegImagePlugin)")  # about odd metadata
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)

_TURNS: dict[object, Image.Transpose] = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_one_large_image = threading.Lock()


class ImageError(FeatshardError):
    """Why one file gives no features. The message leaves the file's name to whoever reports it."""


def is_image_file(path: str) -> bool:
    """By its suffix, so that a broken image is reported; or else by its first bytes."""
    suffix = os.path.splitext(path)[1].lower()
    if suffix in READABLE_SUFFIXES or suffix in UNREADABLE_SUFFIXES:
        return True
    if not os.path.isfile(path):  # opening a pipe would wait for ever
        return False
    try:
        Image.open(path, formats=FORMATS).close()
    except Image.DecompressionBombError:
        return True
    except Exception:
        return False
    return True


def suffix_of(path: Path) -> str:
    """The usual one for a readable file's format."""
    with Image.open(path, formats=FORMATS) as image:
        return (
            ".jpg"
            if image.format in ("JPEG", "MPO")
            else ".jp2"
            if image.format == "JPEG2000"
            else f".{image.format}".lower()
        )


def read_image_file(path: str | Path) -> bytes:
    if (suffix := os.path.splitext(path)[1].lower()) in UNREADABLE_SUFFIXES:
        raise ImageError(f"{suffix} files cannot be read; convert it to JPEG, PNG or TIFF")
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise ImageError("not a regular file")
        if status.st_size > MAX_FILE_BYTES:
            raise ImageError(f"too large: {status.st_size:,} bytes, and the limit is {MAX_FILE_BYTES:,}")
        data = Path(path).read_bytes()
    except OSError as error:
        raise ImageError(f"cannot be read: {error.strerror}") from error
    except MemoryError:
        raise ImageError(NO_MEMORY) from None
    if not data:
        raise ImageError("the file is empty")
    return data


@contextmanager
def decoded(data: bytes, enough_side: int | None = None) -> Iterator[Image.Image]:
    """The picture, for the length of the block. Threads take turns at large ones, to bound memory.
    With `enough_side`, a JPEG may come smaller and sooner, which is for display and never for features."""
    with _as_image_error():
        image: Image.Image = Image.open(io.BytesIO(data), formats=FORMATS)
    if (pixels := image.width * image.height) > MAX_PIXELS:
        raise ImageError(f"too large: {image.width}×{image.height}, and the limit is {MAX_PIXELS:,} pixels")
    if enough_side:
        image.draft(None, (enough_side, enough_side))
    with _one_large_image if pixels > LARGE_PIXELS else nullcontext():
        with _as_image_error(pixels):
            image = _loaded(image, data)  # which turns a TIFF upright, and removes its orientation
            rgb = _upright(to_srgb(_on_white(to_8_bits(image, data)), image, data), _orientation(image))
        try:
            yield rgb
        finally:
            image.close()
            rgb.close()


def upright_size(data: bytes) -> tuple[int, int]:
    """That of what `decoded` gives. A JPEG's header is enough for it."""
    with _as_image_error(), Image.open(io.BytesIO(data), formats=FORMATS) as image:
        if image.format in ("JPEG", "MPO"):
            return image.size[::-1] if _orientation(image) in (5, 6, 7, 8) else image.size
    with decoded(data) as image:
        return image.size


def as_viewed(image: Image.Image) -> Image.Image:
    """Like `decoded`, for an image that the caller has opened or made. It may give back that very image."""
    if not 0 < (pixels := image.width * image.height) <= MAX_PIXELS:
        raise ImageError(f"it is {image.width}×{image.height}, and must have from 1 to {MAX_PIXELS:,} pixels")
    with _as_image_error(pixels):
        image.load()
        narrow = image if image.mode in ("RGB", "RGBA") else to_8_bits(image, b"")
        return _upright(to_srgb(_on_white(narrow), image, b""), _orientation(image))


@contextmanager
def _as_image_error(pixels: int = 0) -> Iterator[None]:
    try:
        yield
    except FeatshardError as error:
        raise ImageError(str(error)) from None
    except UnidentifiedImageError:
        raise ImageError("not an image in a known format, or its header is damaged") from None
    except Image.DecompressionBombError:
        raise ImageError(f"too large: the limit is {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # decoders raise every kind of exception on damaged files
        if ran_out_of_memory(error) or not _can_allocate(pixels * DECODER_BYTES_PER_PIXEL):
            raise ImageError(NO_MEMORY) from None
        raise ImageError(f"truncated or damaged: {str(error).strip() or type(error).__name__}") from error


def _can_allocate(size: int) -> bool:
    """libjpeg and others report a failed allocation as broken data."""
    try:
        np.empty(size, np.uint8)
    except MemoryError:
        return False
    return True


def _loaded(image: Image.Image, data: bytes) -> Image.Image:
    try:
        image.load()
    except OSError:
        if image.format not in ("JPEG", "MPO") or not (whole := with_end_marker(data, len(image.getbands()))):
            raise
        image.close()
        image = Image.open(io.BytesIO(whole), formats=["JPEG"])
        image.load()
    return image


def _orientation(image: Image.Image) -> object:
    try:
        return image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # viewers show a picture whose metadata is damaged
        return None


def _upright(image: Image.Image, orientation: object) -> Image.Image:
    """Not `exif_transpose`, which also rewrites the metadata and fails on any odd tag."""
    return image.transpose(_TURNS[orientation]) if orientation in _TURNS else image


def _on_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image if image.mode in ("RGB", "CMYK") else image.convert("RGB")
    layer = image if image.mode == "RGBA" else image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(layer, mask=layer)
    return page
