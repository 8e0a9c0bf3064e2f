import subprocess
import sys

from PIL import Image

from featshard.pipelines.viewing.drawing import Box, draw_boxes


def drawn(text):
    return draw_boxes(Image.new("RGB", (100, 10)), [Box((0, 0, 50, 9), text)]).tobytes()


def test_letters_are_not_drawn_as_empty_boxes():
    # The last two are not in DejaVu Sans, but in STIX, which comes with Matplotlib.
    letters = "\U0010ffffäéжяλ\U0001d49c\U0001d49e"
    assert len({drawn(f"a {letter} b") for letter in letters}) == len(letters)


def test_ordinary_labels_do_not_search_for_fonts():
    program = "from featshard.pipelines.viewing.lettering import *; import sys; text_width('Bär, кошка 0.9')\n"
    subprocess.run([sys.executable, "-c", program + "assert 'matplotlib' not in sys.modules"], check=True)
