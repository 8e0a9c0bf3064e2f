"""Text in any script: DejaVu Sans where it has the letters, and otherwise a font of the system's that does."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

from PIL import ImageDraw, ImageFont

FONT_SIZE = 14
_NO_CHARACTER = "\U0010ffff"


def text_width(text: str) -> float:
    return sum(font.getlength(run) for run, font in _runs(text))


def draw_text(draw: ImageDraw.ImageDraw, left: float, baseline: float, text: str) -> None:
    for run, font in _runs(text):
        draw.text((left, baseline), run, "black", font, anchor="ls")
        left += font.getlength(run)


def _runs(text: str) -> list[tuple[str, ImageFont.FreeTypeFont]]:
    """A font is kept for as long as it has the letters, so that they join and take their marks."""
    runs: list[tuple[str, str]] = []
    for letter in " ".join(text.split()):
        if runs and _has(runs[-1][1], letter):
            runs[-1] = runs[-1][0] + letter, runs[-1][1]
        else:
            runs.append((letter, font_file_with(letter)))
    return [(run, _font(file)) for run, file in runs]


@cache
def font_file_with(letter: str) -> str:
    if _has(usual := _usual_file(), letter):
        return usual
    return next((file for file in _system_files() if _has(file, letter)), usual)


@cache
def _usual_file() -> str:
    """Matplotlib's copy, found without the time that importing it takes."""
    package = find_spec("matplotlib")
    assert package
    return str(Path(str(package.origin)).with_name("mpl-data") / "fonts" / "ttf" / "DejaVuSans.ttf")


@cache
def _system_files() -> list[str]:
    """Plain faces first. The Last Resort font has a placeholder for every letter."""
    from matplotlib.font_manager import findSystemFonts, fontManager

    faces = sorted(
        fontManager.ttflist,
        key=lambda face: (face.style != "normal", face.weight != 400, "Sans" not in face.name, face.fname),
    )
    files = dict.fromkeys([*(face.fname for face in faces), *sorted(findSystemFonts())])  # also those installed lately
    return [file for file in files if "lastresort" not in file.lower()]


@cache
def _font(file: str) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(file, FONT_SIZE)


@cache
def _has(file: str, letter: str) -> bool:
    """A font draws every letter that it lacks as the same box."""
    try:
        font = ImageFont.truetype(file, FONT_SIZE, layout_engine=ImageFont.Layout.BASIC)
        drawn, box = ((font.getbbox(each), bytes(font.getmask(each))) for each in (letter, _NO_CHARACTER))
    except OSError:  # such as a font of bitmaps in another size
        return False
    return drawn != box
