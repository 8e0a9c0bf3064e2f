"""Brings a picture's colours into sRGB, which is what the networks were trained on."""

import io
import re
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

type Light = NDArray[np.float32]

# Transfer functions and primaries go by their numbers in ITU-T H.273.
PQ, HLG = 16, 18
BT2020, DISPLAY_P3 = 9, 12
TO_SRGB_PRIMARIES = {
    BT2020: ((1.6605, -0.5876, -0.0728), (-0.1246, 1.1329, -0.0083), (-0.0182, -0.1006, 1.1187)),
    DISPLAY_P3: ((1.2249, -0.2249, 0.0), (-0.0421, 1.0421, 0.0), (-0.0196, -0.0786, 1.0983)),
}
PAPER_WHITE, HLG_PEAK = 203, 1000  # cd/m², from ITU-R BT.2408
LUMINANCE = np.array([0.2627, 0.678, 0.0593], np.float32)  # of BT.2020's primaries
KNEE = 0.5  # of paper white; what is brighter is compressed to make room for highlights
# The mean change, in levels, from which a profile is applied: Adobe RGB and Display P3 make 10, BT.2020 17.
# One in seven of COCO's photographs has a mild one, and published features and our released versions ignore those.
FAR_FROM_SRGB = 14
STRIP_PIXELS = 1 << 20


def to_srgb(image: Image.Image, original: Image.Image, data: bytes) -> Image.Image:
    """`image` is RGB or CMYK, and holds the values of `original`, which was opened from `data`."""
    profile = original.info.get("icc_profile") or b""
    primaries, transfer = _code_points(original, profile, data)
    if image.mode == "RGB" and (transfer in (PQ, HLG) or (primaries == BT2020 and not profile)):
        return _from_code_points(image, primaries, transfer)
    mode = "L" if Image.getmodebase(original.mode) == "L" else image.mode
    if isinstance(profile, bytes) and profile and (transform := _transform(profile, mode)):
        return transform.apply(image if image.mode == mode else image.convert(mode))
    return image if image.mode == "RGB" else image.convert("RGB")


@lru_cache(maxsize=4)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None if it is close to sRGB, or if a viewer would ignore it: it is damaged, or for another kind of image."""
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    chart = Image.fromarray((np.indices((6, 6, 6)).reshape(3, 1, -1).T * 51).astype(np.uint8)).convert(mode)
    change = np.asarray(transform.apply(chart), int) - np.asarray(chart.convert("RGB"))
    return transform if mode == "CMYK" or np.abs(change).mean() > FAR_FROM_SRGB else None


def _code_points(image: Image.Image, profile: bytes, data: bytes) -> tuple[int, int]:
    """The primaries and the transfer function, or zeros. Pillow passes them on only for HEIF."""
    found = None
    if image.format == "AVIF" and not profile:
        found = re.search(rb"colrnclx\0(.)\0(.)", data[: data.find(b"mdat")], re.DOTALL)
    elif image.format == "PNG":
        found = re.search(rb"\0\0\0\x04cICP(.)(.)", data[: data.find(b"IDAT")], re.DOTALL)
    if found := found or re.search(rb"cicp\0\0\0\0(.)(.)", profile, re.DOTALL):
        return ord(found[1]), ord(found[2])
    stated = image.info.get("nclx_profile") or {}
    return stated.get("color_primaries", 0), stated.get("transfer_characteristics", 0)


def _from_code_points(image: Image.Image, primaries: int, transfer: int) -> Image.Image:
    matrix = np.array(TO_SRGB_PRIMARIES.get(primaries, np.eye(3)), np.float32)
    decoding = _decoded(np.linspace(0, 1, 256), transfer).astype(np.float32)

    def light_of(pixels: NDArray[np.uint8]) -> Light:
        light = decoding[pixels]
        if transfer == HLG:  # it holds the scene's light, which a display shows with more contrast
            light *= (light @ LUMINANCE)[..., None] ** 0.2 * (HLG_PEAK / PAPER_WHITE)
        return np.asarray(light @ matrix.T).clip(min=0)

    pixels, peak = np.array(image), 1.0
    if transfer in (PQ, HLG):
        step = 1 + max(image.size) // 512
        peak = max(peak, float(np.quantile(light_of(pixels[::step, ::step]).max(axis=-1), 0.999)))
    for strip in np.array_split(pixels, 1 + image.width * image.height // STRIP_PIXELS):
        light = _compressed(light_of(strip), peak).clip(0, 1)
        strip[:] = (255 * np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)).round()
    return Image.fromarray(pixels)


def _decoded(signal: NDArray[np.float64], transfer: int) -> NDArray[np.float64]:
    """Linear light: for PQ in units of paper white, and otherwise up to 1."""
    if transfer == PQ:
        root = signal ** (1 / 78.84375)
        relative = (np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)
        return np.asarray(relative * 10_000 / PAPER_WHITE)
    if transfer == HLG:
        return np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def _compressed(light: Light, peak: float) -> Light:
    """Reinhard's curve above the knee, which takes `peak` to 1 and keeps hues. A peak of 1 changes nothing."""
    brightest = np.maximum(light.max(axis=-1, keepdims=True), KNEE)
    excess, most = (brightest - KNEE) / (1 - KNEE), (peak - KNEE) / (1 - KNEE)
    compressed: Light = light * (KNEE + (1 - KNEE) * excess * (1 + excess / most**2) / (1 + excess)) / brightest
    return compressed
