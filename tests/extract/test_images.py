import io
import re
import struct
import subprocess
import sys
import zlib
from functools import partial

import numpy as np
import pillow_heif
import png
import pytest
import tifffile
from PIL import Image, ImageCms, PngImagePlugin
from skimage import data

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
    file = saved(Image.effect_noise((96, 96), 60).convert("RGB"), file_format)
    with pytest.raises(ImageError, match="damaged"):
        pixels(file[: len(file) * 2 // 3])


def test_a_pgm_names_its_white_and_a_tiffs_zero_can_be_white():
    assert pixels(saved(Image.fromarray(np.full((4, 4), 200, np.uint16)), "PPM"))[0, 0, 0] == 1
    image = Image.fromarray(np.array([[0, 13107, 65535]], np.uint16))
    assert pixels(saved(image, "TIFF", tiffinfo={262: 0}))[0, :, 0].tolist() == [255, 204, 0]


@pytest.fixture(scope="module")
def photo():
    return data.astronaut()[::4, ::4].astype(int)


def as_png(samples):
    height, width, bands = samples.shape
    writer = png.Writer(width, height, greyscale=bands < 3, alpha=bands % 2 == 0, bitdepth=16)
    writer.write(file := io.BytesIO(), samples.reshape(height, -1).tolist())
    return file.getvalue()


def as_tiff(samples, **options):
    tifffile.imwrite(file := io.BytesIO(), samples.squeeze(), **options)
    return file.getvalue()


DEEP_FILES = {
    "png": as_png,
    "tiff": as_tiff,
    "big-endian tiff": partial(as_tiff, byteorder=">", rowsperstrip=16),
    "compressed tiff": partial(as_tiff, compression="zlib", predictor=True),
}


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize(
    ("kind", "bands"), [*((kind, bands) for kind in DEEP_FILES for bands in (1, 3, 4)), ("png", 2)]
)
def test_fewer_bits_in_a_16_bit_file(photo, kind, bands, bits):
    colours = photo if bands > 2 else photo[..., :1]
    samples = np.dstack([colours, np.full(photo.shape[:2], 255)])[..., :bands]
    file = DEEP_FILES[kind]((samples * (2**bits - 1) / 255).round().astype(np.uint16))
    assert np.abs(pixels(file) - colours).max() <= 1


@pytest.mark.parametrize("options", [{}, {"compression": "zlib"}])
@pytest.mark.parametrize("bits", [12, 16])
def test_a_16_bit_tiff_with_a_plane_for_each_colour(photo, bits, options):
    planes = (photo.transpose(2, 0, 1) * (2**bits - 1) / 255).round().astype(np.uint16)
    file = as_tiff(planes, photometric="rgb", planarconfig="separate", **options)
    if bits == 12 and options:
        with pytest.raises(ImageError, match="save it interleaved"):
            pixels(file)
    else:
        assert np.abs(pixels(file) - photo).max() <= 1


@pytest.mark.parametrize("bands", [1, 3])
def test_a_dark_picture_that_was_widened_to_16_bits_stays_dark(photo, bands):
    dark = photo[..., :bands] // 8
    assert (pixels(as_png(dark * 257)) == dark).all()


@pytest.mark.parametrize(
    ("dtype", "black", "white", "no_data"),
    [
        *((np.float32, 0, 1, each) for each in (-9999, -3.4e38, np.nan, -np.inf, 9.97e36)),
        (np.float32, 0, 255, -9999),
        (np.float32, 0, 4095, -9999),
        (np.float32, 0, 1.5, -9999),
        (np.float32, 1200, 1500, -9999),
        (np.float32, -40, 35, -9999),
        (np.int16, -400, 3000, -32768),
        (np.uint16, 29000, 30500, 29000),
        (np.uint16, 0, 4095, 65535),
    ],
)
def test_measurements_fill_the_range_whatever_marks_the_gaps(photo, dtype, black, white, no_data):
    samples = (black + photo[..., 0] / 255 * (white - black)).astype(dtype)
    samples[:20] = no_data
    assert np.abs(pixels(as_tiff(samples))[20:, :, 0] - photo[20:, :, 0]).max() <= 1


def test_a_tiff_can_name_its_value_for_no_data():
    file = as_tiff(np.array([[-1, 0], [51, 255]], np.float32), extratags=[(42113, "s", 0, "-1")])
    assert pixels(file)[..., 0].tolist() == [[0, 0], [51, 255]]


def to_xyz(*primaries):
    """From chromaticities, with the white of D65."""
    red_green_blue = np.array([[x / y, 1, (1 - x - y) / y] for x, y in primaries]).T
    return red_green_blue * np.linalg.solve(red_green_blue, [0.3127 / 0.329, 1, 0.3583 / 0.329])


SRGB, BT2020 = to_xyz((0.64, 0.33), (0.3, 0.6), (0.15, 0.06)), to_xyz((0.708, 0.292), (0.17, 0.797), (0.131, 0.046))
P3 = to_xyz((0.68, 0.32), (0.265, 0.69), (0.15, 0.06))


def linear(photo, primaries):
    light = np.where(photo <= 10, photo / 255 / 12.92, ((photo / 255 + 0.055) / 1.055) ** 2.4)
    return (light @ np.linalg.solve(primaries, SRGB).T).clip(0, None)


def pq(nits):
    power = (nits / 10000) ** (2610 / 16384)
    return ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)


def hlg(nits):
    luminance = (nits @ [0.2627, 0.678, 0.0593] / 1000).clip(1e-9)[..., None]
    scene = nits / 1000 * luminance ** (-0.2 / 1.2)
    return np.where(
        scene <= 1 / 12, (3 * scene) ** 0.5, 0.17883277 * np.log(12 * scene.clip(1 / 12) - 0.28466892) + 0.55991073
    )


def with_code_points(signal, file_format, primaries, transfer):
    image = Image.fromarray((signal * 255).round().astype(np.uint8))
    if file_format == "PNG":
        (chunks := PngImagePlugin.PngInfo()).add(b"cICP", bytes([primaries, transfer, 0, 1]))
        return saved(image, "PNG", pnginfo=chunks)
    if file_format == "AVIF":
        file = saved(image, "AVIF", quality=100, subsampling="4:4:4", speed=10)
        return file.replace(b"nclx\0\x01\0\x0d", b"nclx" + struct.pack(">HH", primaries, transfer))
    heif = pillow_heif.from_bytes("RGB;16", image.size, (signal * 65535).astype(np.uint16).tobytes())
    stated = {"color_primaries": primaries, "transfer_characteristics": transfer, "matrix_coefficients": 9}
    heif.save(file := io.BytesIO(), quality=-1, chroma=444, full_range_flag=1, **stated)
    return file.getvalue()


@pytest.mark.parametrize("file_format", ["HEIF", "AVIF", "PNG"])
@pytest.mark.parametrize(("transfer", "encode"), [(16, pq), (18, hlg)])
def test_high_dynamic_range(photo, file_format, transfer, encode):
    file = with_code_points(encode(203 * linear(photo, BT2020)), file_format, 9, transfer)
    assert np.abs(pixels(file) - photo).mean() < 3


def test_highlights_are_compressed_and_shadows_kept():
    nits = np.array([[203 * 0.216, 203, 400, 1000, 1000]])[..., None].repeat(3, axis=2)
    grey, paper, bright, brightest, _ = pixels(with_code_points(pq(nits), "PNG", 9, 16))[0, :, 0]
    assert grey == pytest.approx(128, abs=2)
    assert 215 < paper < bright < brightest == 255


def icc_profile(primaries, gamma):
    """Of the simplest kind: three colorants, adapted to D50, and one gamma."""
    to_d50 = np.array([[1.0479, 0.0229, -0.0502], [0.0296, 0.9904, -0.0171], [-0.0092, 0.0151, 0.7519]])
    colorants = dict(zip((b"rXYZ", b"gXYZ", b"bXYZ"), (to_d50 @ primaries).T, strict=True))
    tags = {name: struct.pack(">4s4x3i", b"XYZ ", *(each * 65536).astype(int)) for name, each in colorants.items()}
    tags |= dict.fromkeys((b"rTRC", b"gTRC", b"bTRC"), struct.pack(">4s4xIH6x", b"curv", 1, round(gamma * 256)))
    table = b"".join(struct.pack(">4sII", name, 204 + 20 * index, 20) for index, name in enumerate(tags))
    return struct.pack(">I", 324) + SRGB_PROFILE[4:128] + struct.pack(">I", 6) + table + b"".join(tags.values())


SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "TIFF", "WEBP", "HEIF"])
def test_a_wide_gamut_profile_is_applied(photo, file_format):
    image = Image.fromarray((linear(photo, BT2020) ** (1 / 1.8) * 255).round().astype(np.uint8))
    options = {"quality": 100, "subsampling": 0, "lossless": True, "chroma": 444} if file_format != "TIFF" else {}
    assert np.abs(np.asarray(image) - photo).mean() > 8
    assert (
        np.abs(pixels(saved(image, file_format, icc_profile=icc_profile(BT2020, 1.8), **options)) - photo).mean() < 2.5
    )


def test_wide_primaries_can_be_named_by_number(photo):
    light = linear(photo, BT2020)
    signal = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    assert np.abs(pixels(with_code_points(signal, "PNG", 9, 13)) - photo).mean() < 1


@pytest.mark.parametrize("profile", [icc_profile(P3, 2.2), SRGB_PROFILE + bytes(3 << 20), b"junk" * 99], ids=len)
def test_a_profile_that_is_mild_large_or_damaged_changes_nothing(photo, profile):
    assert (pixels(saved(Image.fromarray(photo.astype(np.uint8)), "PNG", icc_profile=profile)) == photo).all()


JPEG_KINDS = [{}, {"progressive": True}, {"restart_marker_rows": 1}, {"subsampling": 0, "optimize": True}]


@pytest.mark.parametrize("options", JPEG_KINDS)
@pytest.mark.parametrize(
    "ending", [b"", b"\xff", bytes(999), b"\0\0\1\nvideo" + np.random.default_rng(0).bytes(9999)], ids=len
)
def test_a_whole_jpeg_needs_no_end_marker(photo, options, ending):
    file = saved(Image.fromarray(photo.astype(np.uint8)), "JPEG", **options)
    assert (pixels(file[:-2] + ending) == pixels(file)).all()


@pytest.mark.parametrize("options", JPEG_KINDS)
def test_a_jpeg_that_is_cut_anywhere_is_refused(photo, options):
    file = saved(Image.fromarray(photo.astype(np.uint8)), "JPEG", **options)
    markers = [at for each in re.finditer(rb"\xff[\xc4\xd0-\xd7\xda]", file) for at in each.span()]
    for end in [*range(700, len(file) - 40, 97), *markers]:
        with pytest.raises(ImageError, match="damaged"):
            pixels(file[:end])


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on memory")
@pytest.mark.parametrize(("options", "megabytes"), [({}, 20), ({"progressive": True, "subsampling": 0}, 140)])
def test_running_out_of_memory_is_not_called_damage(tmp_path, options, megabytes):
    Image.new("RGB", (5000, 5000)).save(tmp_path / "large.jpg", **options)
    program = f"""
import psutil, resource
from featshard.extract.images import decoded, read_image_file
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + ({megabytes} << 20),) * 2)
decoded(read_image_file("large.jpg")).__enter__()
"""
    errors = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True).stderr
    assert "ImageError: too little memory" in errors
