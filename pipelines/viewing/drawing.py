"""Draws labelled boxes on a photograph."""

from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image, ImageColor, ImageDraw

from featshard.pipelines.viewing.lettering import FONT_SIZE, draw_text, text_width

LONG_SIDE = 1000
TAG_HEIGHT = FONT_SIZE + 6
FOOTER_LINE = FONT_SIZE + 9
Corners = tuple[float, float, float, float]


class Box(NamedTuple):
    corners: Corners  # in pixels of the original
    text: str | None  # None draws a faint outline


def draw_boxes(photo: Image.Image, boxes: Sequence[Box], footer: Sequence[str] = ()) -> Image.Image:
    """The photograph at a size where labels are legible, with the first boxes on top."""
    scale = LONG_SIDE / max(photo.size)
    width, height = (max(1, round(side * scale)) for side in photo.size)
    page_width = max([width, *(int(text_width(line)) + 12 for line in footer)])
    page = Image.new("RGB", (page_width, height + FOOTER_LINE * len(footer)), "white")
    page.paste(photo.resize((width, height), Image.Resampling.BICUBIC))
    draw = ImageDraw.Draw(page, "RGBA")
    for index, box in reversed(list(enumerate(boxes))):
        colour = _colour(index) if box.text else (255, 255, 255, 110)
        draw.rectangle([corner * scale for corner in box.corners], outline=colour, width=2 if box.text else 1)
    taken: list[Corners] = []
    for index, (corners, text) in enumerate(boxes):
        if text:
            tag = _free_place(corners[0] * scale, corners[1] * scale, text_width(text) + 6, page.size, taken)
            taken.append(tag)
            draw.rectangle(tag, fill=_colour(index))
            draw_text(draw, tag[0] + 3, tag[1] + FONT_SIZE + 1, text)
    for index, line in enumerate(footer):
        draw_text(draw, 6, height + FOOTER_LINE * index + FONT_SIZE + 3, line)
    return page


def _colour(index: int) -> tuple[int, ...]:
    return ImageColor.getrgb(f"hsv({index * 137 % 360},60%,100%)")  # the golden angle keeps neighbours apart


def _free_place(x: float, y: float, width: float, page: tuple[int, int], taken: list[Corners]) -> Corners:
    """At the box's corner, or as little below it as clears the earlier tags."""
    x, y = max(0, min(x, page[0] - width)), max(0, min(y, page[1] - TAG_HEIGHT))
    for left, top, right, bottom in sorted(taken, key=lambda tag: tag[1]):
        collides = left < x + width and x < right and top < y + TAG_HEIGHT and y < bottom
        if collides and bottom + TAG_HEIGHT <= page[1]:
            y = bottom
    return x, y, x + width, y + TAG_HEIGHT
