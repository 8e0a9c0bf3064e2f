"""Any image file as upright 8-bit RGB: what a viewer would show."""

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
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from featshard.store.errors import FeatshardError

pillow_heif.register_heif_opener()

DECODING = "exif-upright, first frame, alpha on white"  # part of every recipe
MAX_PIXELS = 250_000_000
MAX_FILE_BYTES = 1 << 30
LARGE_PIXELS = 30_000_000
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
    if not data:
        raise ImageError("the file is empty")
    return data


@contextmanager
def decoded(data: bytes, enough_side: int | None = None) -> Iterator[Image.Image]:
    """The picture, for the length of the block. Threads take turns at large ones, to bound memory.
    With `enough_side`, a JPEG may come smaller and sooner, which is for display and never for features."""
    with _as_image_error():
        image = Image.open(io.BytesIO(data), formats=FORMATS)
    if (pixels := image.width * image.height) > MAX_PIXELS:
        raise ImageError(f"too large: {image.width}×{image.height}, and the limit is {MAX_PIXELS:,} pixels")
    if enough_side:
        image.draft(None, (enough_side, enough_side))
    with _one_large_image if pixels > LARGE_PIXELS else nullcontext():
        with _as_image_error():
            image.load()  # which turns a TIFF upright, and removes its orientation
            rgb = _upright(_to_rgb(image), _orientation(image))
        try:
            yield rgb
        finally:
            image.close()
            rgb.close()


@contextmanager
def _as_image_error() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise ImageError("not an image in a known format, or its header is damaged") from None
    except Image.DecompressionBombError:
        raise ImageError(f"too large: the limit is {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # decoders raise every kind of exception on damaged files
        raise ImageError(f"truncated or damaged: {str(error).strip() or type(error).__name__}") from error


def _orientation(image: Image.Image) -> object:
    try:
        return image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # viewers show a picture whose metadata is damaged
        return None


def _upright(image: Image.Image, orientation: object) -> Image.Image:
    """Not `exif_transpose`, which also rewrites the metadata and fails on any odd tag."""
    return image.transpose(_TURNS[orientation]) if orientation in _TURNS else image


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        image = _to_8_bits(image)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        image = _through_profile(image, profile)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    layer = image if image.mode == "RGBA" else image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(layer, mask=layer)
    return page


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns 16-bit grey white and 0–1 floats black."""
    samples = np.asarray(image)
    values = np.nan_to_num(samples.astype(np.float32), copy=False, posinf=0, neginf=0)
    lowest, highest = float(values.min()), float(values.max())
    scales: tuple[int, ...] = (1, 255, 65535) if image.mode == "F" else (255, 65535) if image.mode == "I" else (65535,)
    tags = getattr(image, "tag_v2", {})
    if image.format == "PPM" and image.mode == "I":  # Pillow has stretched it to 16 bits
        scales = (65535,)
    elif tags.get(ExifTags.Base.BitsPerSample) == (12,):
        scales = (4095,)
    white = next((scale for scale in scales if highest <= scale), highest)
    black, white = (lowest, highest) if lowest < 0 else (0, white)
    values -= black
    values *= 255 / ((white - black) or 1)
    grey = values.round(out=values).astype(np.uint8)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # zero is white; Pillow inverts only 8 bits
        grey = 255 - grey
    if (transparent := image.info.get("transparency")) is not None:
        grey[samples == transparent] = 255
    return Image.fromarray(grey)


def _through_profile(image: Image.Image, profile: bytes) -> Image.Image:
    try:
        return (
            ImageCms.profileToProfile(image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB")
            or image
        )
    except ImageCms.PyCMSError:
        return image  # viewers, too, ignore a profile that is damaged or is not for CMYK
