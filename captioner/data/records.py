"""Turns the rows of any format into records of images and captions."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from featshard.captioner.data.cells import IMAGE_FILE, FormatError, as_text, is_missing, is_true, unpacked
from featshard.captioner.data.columns import (
    FILE_COLUMNS,
    Choice,
    Columns,
    MissingColumnError,
    column_key,
    completed,
    named_columns,
)
from featshard.store.wording import quoted

# A list of texts may be several captions or one caption's words. Only the whole file tells.
Texts = list[str | list[str]]
_DEEPEST_LIST = 4


class Record(NamedTuple):
    images: Sequence[str]
    captions: Texts
    split: str = ""
    declared_id: str = ""  # the id by which COCO-style results name the image
    flagged: int = 0  # captions that the file marks as not to be used


class RowReader:
    """Reads the rows of one file. `notes` says what it decided by itself, and what was passed over."""

    def __init__(self, choice: Choice) -> None:
        self.choice = choice
        self.notes: list[str] = []
        self._known: dict[tuple[tuple[str, ...], bool], Columns] = {}

    def columns(self, names: tuple[str, ...], row: Sequence[object], needs_image: bool = True) -> Columns:
        if (columns := self._known.get((names, needs_image))) is None:
            named = named_columns(names, self.choice)
            try:
                columns = completed(named, names, row, self.choice, needs_image)
            except MissingColumnError as error:
                if self._known:  # earlier rows had it
                    raise FormatError(str(error)) from None
                raise
            if not named.captions:
                if self._known:
                    raise FormatError("it has no caption under the key that the others use.")
                self.choice = self.choice._replace(caption_column=names[columns.captions[0]])
                self.notes.append(f"Captions come from the column {quoted(names[columns.captions[0]])}.")
            if not needs_image and columns.image is not None and column_key(names[columns.image]) not in FILE_COLUMNS:
                columns = columns._replace(image=None)  # an `id` may be the caption's
            self._known[names, needs_image] = columns
        return columns

    def of_object(self, item: object, where: str, key: str | None = None) -> Record:
        """`key` is the name that the object is filed under, which stands in for an image that it does not name."""
        if not isinstance(item, dict):
            raise FormatError(f"{where} must be an object with the keys 'image' and 'caption'.")
        row = list(item.values())
        try:
            columns = self.columns(tuple(item), row, needs_image=key is None)
        except FormatError as error:
            raise FormatError(f"{where}: {error}") from None
        return record(row, columns, where, key)


def record(row: Sequence[object], columns: Columns, where: str, key: str | None = None) -> Record:
    try:
        images = [key or ""] if columns.image is None else image_names(row[columns.image])
        captions: Texts = []
        flagged = sum([add_captions(row[index], captions) for index in columns.captions])
    except FormatError as error:
        raise FormatError(f"{where}: {error}.") from None
    if len(columns.captions) > 1:  # one column for each caption: an image may have fewer than the others
        captions = [caption for caption in captions if caption] or [""]
    if columns.flags and any(is_true(row[index]) for index in columns.flags):
        captions, flagged = [], flagged + len(captions)
    if columns.folder is not None and (folder := as_text(row[columns.folder])) and not IMAGE_FILE.fullmatch(folder):
        images = [image if "/" in image else f"{folder.rstrip('/')}/{image}" for image in images]
    split = "" if columns.split is None else as_text(row[columns.split])
    declared_id = "" if columns.declared_id is None else as_text(row[columns.declared_id])
    return Record(images, captions, split, declared_id or key or "", flagged)


def image_names(value: object) -> list[str]:
    if isinstance(value, str):
        value = unpacked(value)
    names = []
    for image in value if isinstance(value, list) and value else [value]:
        if isinstance(image, dict):  # Hugging Face's {"bytes": ..., "path": ...}
            image = image.get("path")
        if type(image) not in (str, int, float) or not (name := as_text(image)):
            raise FormatError("the image must be a name or a number. If another column has it, pass --image-column")
        names.append(name)
    return names


def add_captions(value: object, captions: Texts, depth: int = 0) -> int:
    """Adds what a text, a list or an object holds. Returns how many flagged captions it left out."""
    if isinstance(value, str) and isinstance(value := unpacked(value), str):
        captions.append(value)
    elif isinstance(value, dict) and depth < _DEEPEST_LIST and (columns := _columns_inside(tuple(value))).captions:
        return _add_object(value, columns, captions, depth)
    elif is_missing(value) or value == []:
        captions.append("")
    elif isinstance(value, list) and depth < _DEEPEST_LIST:
        if not all(isinstance(item, str) for item in value):
            return sum([add_captions(_joined(item), captions, depth + 1) for item in value])
        captions.append(value)
    else:
        raise FormatError("a caption must be text or a list of texts")
    return 0


def _add_object(item: Mapping[str, Any], columns: Columns, captions: Texts, depth: int) -> int:
    row = list(item.values())
    if columns.flags and any(is_true(row[index]) for index in columns.flags):
        return 1
    return sum([add_captions(row[index], captions, depth + 1) for index in columns.captions])


def _joined(item: object) -> object:
    """A list of single words inside a list is one caption."""
    if isinstance(item, list) and all(isinstance(word, str) and " " not in word for word in item):
        return " ".join(item)
    return item


@lru_cache(maxsize=64)
def _columns_inside(names: tuple[object, ...]) -> Columns:
    return named_columns(list(map(str, names)), Choice())
