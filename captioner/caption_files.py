"""Writes captions as JSON Lines, CSV or COCO's result format."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from featshard.store.errors import FeatshardError
from featshard.store.names import stem

SUFFIXES = (".jsonl", ".csv", ".json")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
START_BYTES = 8192
# How each of our formats begins. Any other file may be the user's references, or part of a run or a store.
_OWN_START = re.compile(rb'\{"image":".*","score":-?\d|\[\n(\{"image_id":|\])|\xef\xbb\xbfimage,caption,score')
_COCO_NAME = re.compile(r"(COCO_[a-z]+\d{4}_)?\d{12}")


class Alternative(msgspec.Struct, frozen=True):
    caption: str
    score: float


class Caption(msgspec.Struct, frozen=True, omit_defaults=True):
    image: str
    caption: str
    score: float  # log probability
    truncated: bool = False  # it was stopped at the limit of words
    alternatives: list[Alternative] = []


def check_output(path: Path, n_best: int) -> None:
    if path.suffix.lower() not in SUFFIXES or path.is_dir():
        raise FeatshardError(f"{path}: give a file name that ends in {', '.join(SUFFIXES)}.")
    if n_best > 1 and path.suffix.lower() == ".json":
        raise FeatshardError(f"{path}: COCO's format has one caption for each image. Use .jsonl or .csv with --n-best.")
    if path.exists() and path.stat().st_size:
        with path.open("rb") as file:
            start = file.read(START_BYTES)
        if not _OWN_START.match(start):
            raise FeatshardError(f"{path} exists and is not a file that `featshard caption` wrote. Give another name.")


def encoded(captions: Iterable[Caption], suffix: str, n_best: int) -> Iterator[bytes]:
    """The file's content, piece by piece."""
    if suffix.lower() == ".jsonl":
        yield from (msgspec.json.encode(caption) + b"\n" for caption in captions)
    elif suffix.lower() == ".json":
        yield b"["
        for index, caption in enumerate(captions):
            result = {"image_id": _coco_id(caption.image), "caption": caption.caption}
            yield b"," * bool(index) + b"\n" + msgspec.json.encode(result)
        yield b"\n]\n"
    else:
        others = [f"{column}_{rank}" for rank in range(2, n_best + 1) for column in ("alternative", "score")]
        yield "\ufeff".encode()  # tells Excel that it is UTF-8
        yield _csv_row(["image", "caption", "score", *others])
        for caption in captions:
            alternatives = [cell for each in caption.alternatives for cell in (each.caption, each.score)]
            yield _csv_row([caption.image, caption.caption, caption.score, *alternatives])


def _coco_id(image: str) -> int | str:
    """A number only for COCO's own file names: someone's `5.jpg` is not COCO's image 5."""
    return int(stem(image)[-12:]) if _COCO_NAME.fullmatch(stem(image)) else image


def _csv_row(cells: Iterable[object]) -> bytes:
    row = io.StringIO()
    csv.writer(row).writerow(
        f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell for cell in cells
    )
    return row.getvalue().encode()
