"""What every format's reader yields, and the column names that tables and JSON objects share."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from featshard.store.wording import examples

_ID_COLUMNS = ("imageid", "cocoid", "imgid")
# Best first: a file name says more than an id.
_IMAGE_COLUMNS = (
    *("image", "imagepath", "imagefile", "imagename", "imagefilename", "filename"),
    *("img", "imgpath", "imgname", "filepath", "file", "path", "photo", "picture", *_ID_COLUMNS, "id"),
)
_CAPTION_COLUMN = re.compile(r"captions?\d*")
_OTHER_CAPTION_COLUMNS = ("text", "comment", "sentence", "sentences", "description")


class FormatError(Exception):
    """A fault in a file's content. The caller adds the file's name."""


class Record(NamedTuple):
    image: str
    captions: Sequence[str]
    split: str = ""
    declared_id: str = ""  # the id by which COCO-style results name the image


class Columns(NamedTuple):
    image: int
    captions: tuple[int, ...]
    split: int | None = None
    declared_id: int | None = None

    def record(self, values: Sequence[object], image: str, captions: Sequence[str]) -> Record:
        split = None if self.split is None else values[self.split]
        declared_id = None if self.declared_id is None else values[self.declared_id]
        return Record(image, captions, as_text(split), as_text(declared_id))


def as_text(value: object) -> str:
    """A name or an id. Tables of numbers often turn 139 into 139.0."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "" if value is None else str(value).strip()


def column_key(name: str) -> str:
    """`Image Name`, `image_name` and `imageName` are one column."""
    return "".join(filter(str.isalnum, name.casefold()))


def find_columns(names: Sequence[str]) -> Columns | None:
    """None unless there is both an image column and a caption column."""
    keys = [column_key(name) for name in names]
    image = next((key for key in _IMAGE_COLUMNS if key in keys), None)
    captions = [index for index, key in enumerate(keys) if _CAPTION_COLUMN.fullmatch(key)]
    others = [index for index, key in enumerate(keys) if key in _OTHER_CAPTION_COLUMNS]
    if image is None or not (captions or others):
        return None
    if not captions and len(others) > 1:
        choices = examples([names[index] for index in others])
        raise FormatError(f"any of {choices} could hold the captions. Rename the right one to 'caption'.")
    for key in (image, "split", *(keys[index] for index in captions)):
        if keys.count(key) > 1:
            raise FormatError(f"more than one column is called {key!r}. Rename or remove all but one.")
    split = keys.index("split") if "split" in keys else None
    declared_id = next((keys.index(key) for key in _ID_COLUMNS if key in keys), None)
    return Columns(keys.index(image), tuple(captions or others), split, declared_id)
