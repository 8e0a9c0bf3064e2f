import io
import struct
import zlib

import numpy as np
import png
import pytest
from PIL import Image

from featshard.extract.images import ImageError, decoded, is_image_file, read_image_file
from tests.support.shared_data import shared


def pixels(source):
    with decoded(source if isinstance(source, bytes) else read_image_file(source)) as image:
        assert image.mode == "RGB"
        return np.asarray(image).astype(int)


def saved(image, file_format, **options):
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()


@pytest.fixture(scope="module")
def awkward():
    return shared("data/awkward")


def test_every_awkward_image_opens(awkward):
    files = [path for path in awkward.rglob("*") if path.is_file()]
    assert {path.name for path in files if not is_image_file(str(path))} == {"LICENSE"}
    assert all(pixels(path).size for path in files if path.name != "LICENSE")


def test_pngsuite_equals_another_decoder(awkward):
    for path in sorted(awkward.glob("pngsuite/*.png")):
        reader = png.Reader(bytes=path.read_bytes())
        reader.preamble()
        reader.sbit = None
        width, height, rows, info = reader.asRGBA()
        rgba = np.array([list(row) for row in rows]).reshape(height, width, 4) / (2 ** info["bitdepth"] - 1)
        on_white = rgba[..., :3] * rgba[..., 3:] + 1 - rgba[..., 3:]
        assert np.abs(pixels(path) - on_white * 255).max() <= 2, path.name


def test_exif_orientations_all_come_upright(awkward):
    upright = pixels(awkward / "exif/Landscape_1.jpg")
    for orientation in range(2, 9):
        assert (
            np.abs(pixels(awkward / f"exif/Landscape_{orientation}.jpg") - upright).mean() < 6
        )  # each has its own digit


@pytest.mark.parametrize(
    "name", [".avif", ".bmp", ".gif", ".jpg", ".tif", ".webp", ".Lab.tif", "_lzw.tif", "_orientation_6.webp"]
)
def test_one_picture_in_many_formats(awkward, name):
    assert np.abs(pixels(awkward / f"pillow/hopper{name}") - pixels(awkward / "pillow/hopper.png")).mean() < 8


@pytest.mark.parametrize("name", ["hopper_16bit.pgm", "hopper_gray.jpg"])
def test_grey_pictures(awkward, name):
    grey = np.asarray(Image.open(awkward / "pillow/hopper.png").convert("L"))
    assert np.abs(pixels(awkward / "pillow" / name)[..., 0] - grey).mean() < 8


def test_cmyk_goes_through_its_profile(awkward):
    with_profile = Image.open(awkward / "pillow/pil_sample_cmyk.jpg")
    assert (
        np.abs(pixels(awkward / "pillow/pil_sample_cmyk.jpg") - pixels(awkward / "pillow/pil_sample_rgb.jpg")).mean()
        < 12
    )
    cyan = Image.new("CMYK", (8, 8), (255, 0, 0, 0))
    assert pixels(saved(cyan, "TIFF"))[0, 0].tolist() == [0, 255, 255]
    if profile := with_profile.info.get("icc_profile"):
        assert pixels(saved(cyan, "TIFF", icc_profile=profile))[0, 0, 1] < 200


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_rotation_is_applied_once(file_format):
    image = Image.new("RGB", (64, 32), "blue")
    image.paste("red", (0, 0, 32, 32))
    exif = Image.Exif()
    exif[0x0112] = 6
    upright = pixels(saved(image, file_format, exif=exif.tobytes()))
    assert upright.shape == (64, 32, 3)
    assert (upright[8, 16].argmax(), upright[56, 16].argmax()) == (0, 2)


def test_odd_metadata_does_not_spoil_a_picture():
    rotated, resolution_as_text = struct.pack("<HHII", 0x0112, 3, 1, 6), struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0\x08\0\0\0\x02\0" + rotated + resolution_as_text + bytes(4)
    assert pixels(saved(Image.new("RGB", (8, 4)), "JPEG", exif=exif)).shape == (8, 4, 3)
    assert pixels(saved(Image.new("RGB", (8, 4)), "PNG", exif=b"junk junk junk")).shape == (4, 8, 3)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (np.array([[0, 32896, 65535]], np.uint16), [0, 128, 255]),
        (np.array([[0, 0.2, 1]], np.float32), [0, 51, 255]),
        (np.array([[np.nan, 51, 255]], np.float32), [0, 51, 255]),
        (np.array([[-10, 0, 40]], np.int32), [0, 51, 255]),
    ],
)
def test_deep_grey_is_scaled_not_clipped(values, expected):
    assert pixels(saved(Image.fromarray(values), "TIFF"))[0, :, 0].tolist() == expected


def test_twelve_bit_grey_reaches_white():
    tags = {256: 4, 257: 1, 258: 12, 259: 1, 262: 1, 273: 8, 278: 1, 279: 6}
    directory = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    samples = bytes.fromhex("000333808fff")
    tiff = b"II*\0" + struct.pack("<I6sH", 14, samples, len(tags)) + directory + bytes(4)
    assert pixels(tiff)[0, :, 0].tolist() == [0, 51, 128, 255]


@pytest.mark.parametrize("file_format", ["GIF", "PNG", "WEBP", "TIFF"])
def test_the_first_frame_is_used(file_format):
    red, blue = Image.new("RGB", (8, 8), "red"), Image.new("RGB", (8, 8), "blue")
    assert pixels(saved(red, file_format, save_all=True, append_images=[blue]))[0, 0].argmax() == 0


@pytest.mark.filterwarnings("error")
def test_a_hundred_megapixels():
    with decoded(saved(Image.new("L", (12000, 8400), 77), "JPEG")) as image:
        assert (image.size, image.getpixel((11999, 8399))) == ((12000, 8400), (77, 77, 77))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [16_000, 100_000])
def test_an_oversized_image_is_refused_from_its_header(side):
    small = saved(Image.new("L", (1, 1)), "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + small[24:29]
    with pytest.raises(ImageError, match="too large"):
        pixels(small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:])


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF"])
def test_a_truncated_file_is_an_error(file_format):
    data = saved(Image.effect_noise((96, 96), 60).convert("RGB"), file_format)
    with pytest.raises(ImageError, match="damaged"):
        pixels(data[: len(data) * 2 // 3])


@pytest.mark.parametrize(("format", "options", "expected"), [("PPM", {}, 1), ("TIFF", {"tiffinfo": {262: 0}}, 254)])
def test_dark_16_bit_grey_is_not_stretched_and_zero_can_be_white(format, options, expected):
    Image.fromarray(np.full((4, 4), 200, np.uint16)).save(file := io.BytesIO(), format, **options)
    with decoded(file.getvalue()) as image:
        assert image.getpixel((0, 0)) == (expected,) * 3
