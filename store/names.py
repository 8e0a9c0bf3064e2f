"""The short names that find an image besides its id: file name, stem and COCO number."""

import re
import unicodedata

_COCO_STEM = re.compile(r"(?:COCO_[a-z]+\d{4}_)?(\d{1,18})", re.ASCII | re.IGNORECASE)


def file_name(image_id: str) -> str:
    """The last part of an id, with accents composed: macOS and Linux spell them differently."""
    return unicodedata.normalize("NFC", image_id.rpartition("/")[2])


def stem(image_id: str) -> str:
    name = file_name(image_id)
    return name.rpartition(".")[0] or name


def coco_number(image_stem: str) -> int | None:
    """139 for `COCO_val2014_000000000139`, `000000000139` and `139`."""
    match = _COCO_STEM.fullmatch(image_stem)
    return int(match[1]) if match else None
