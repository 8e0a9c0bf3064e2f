"""Writes captions as JSON Lines, CSV or COCO's result format."""

import csv
import io
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from featshard.store.errors import FeatshardError
from featshard.store.names import coco_number

SUFFIXES = (".jsonl", ".csv", ".json")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class Alternative(msgspec.Struct, frozen=True):
    caption: str
    score: float


class Caption(msgspec.Struct, frozen=True, omit_defaults=True):
    image: str
    caption: str
    score: float  # log probability
    truncated: bool = False  # it was stopped at the limit of words
    alternatives: list[Alternative] = []


def check_format(path: Path, n_best: int) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise FeatshardError(f"{path}: give a file name that ends in {', '.join(SUFFIXES)}.")
    if n_best > 1 and path.suffix.lower() == ".json":
        raise FeatshardError(f"{path}: COCO's format has one caption for each image. Use .jsonl or .csv with --n-best.")


def encoded(captions: Iterable[Caption], suffix: str, n_best: int) -> Iterator[bytes]:
    """The file's content, piece by piece."""
    if suffix.lower() == ".jsonl":
        yield from (msgspec.json.encode(caption) + b"\n" for caption in captions)
    elif suffix.lower() == ".json":
        yield b"["
        for index, caption in enumerate(captions):
            number = coco_number(caption.image)
            result = {"image_id": caption.image if number is None else number, "caption": caption.caption}
            yield b"," * bool(index) + b"\n" + msgspec.json.encode(result)
        yield b"\n]\n"
    else:
        others = [f"{column}_{rank}" for rank in range(2, n_best + 1) for column in ("alternative", "score")]
        yield "\ufeff".encode()  # tells Excel that it is UTF-8
        yield _csv_row(["image", "caption", "score", *others])
        for caption in captions:
            alternatives = [cell for each in caption.alternatives for cell in (each.caption, each.score)]
            yield _csv_row([caption.image, caption.caption, caption.score, *alternatives])


def _csv_row(cells: Iterable[object]) -> bytes:
    row = io.StringIO()
    csv.writer(row).writerow(
        f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell for cell in cells
    )
    return row.getvalue().encode()
