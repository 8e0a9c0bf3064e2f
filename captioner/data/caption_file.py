"""Reads a caption file of any supported format and groups its captions by image."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path

from featshard.captioner.data.cells import FormatError
from featshard.captioner.data.columns import Choice, MissingColumnError
from featshard.captioner.data.folder_format import files_under, read_sidecars
from featshard.captioner.data.json_formats import read_json
from featshard.captioner.data.records import Record, RowReader
from featshard.captioner.data.split_labels import SPLIT_OF_LABEL
from featshard.captioner.data.table_formats import read_table
from featshard.captioner.data.text_file import read_text
from featshard.captioner.data.unspaced import is_unspaced
from featshard.store.errors import FeatshardError
from featshard.store.names import Fit, fit
from featshard.store.presence import is_file, is_folder
from featshard.store.wording import counted, quoted

MAX_CAPTION_CHARACTERS = 10_000

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_JSON_START = re.compile(r'\s*(?:\[\s*)?\{\s*"')
_METADATA = re.compile(r"(?:.*/)?metadata\.(?:jsonl|csv|parquet)")


@dataclass(slots=True)
class Entry:
    captions: list[str] = field(default_factory=list)  # as written, empty ones too
    split_labels: tuple[str, ...] = ()  # as written; more than one if the image's rows differ
    flagged: int = 0  # further captions, which the file marks as not to be used


@dataclass(frozen=True)
class CaptionFile:
    path: Path
    images: dict[str, Entry]  # by the file's own names for them
    names_by_declared_id: dict[str, str]  # where the file has ids, as COCO's and Karpathy's do
    notes: list[str]  # for the user: what was passed over, and what was decided from the file's shape

    def declared_ids(self) -> dict[str, str]:
        if not self.names_by_declared_id:
            raise FeatshardError(f"{self.path} gives its images no ids. Karpathy's and COCO's files do.")
        return self.names_by_declared_id

    def references(self) -> dict[str, list[str]]:
        """Each image's captions, without the empty ones."""
        return {name: list(filter(str.strip, entry.captions)) for name, entry in self.images.items()}

    def full_name(self, name: str) -> str:
        """One of its names, as a path from the file's own folder."""
        return os.path.normpath(os.path.join(self._folder, name))

    def means_another_file(self, name: str, other: str) -> bool:
        """Whether both lead to files, and not to the same one: `1.jpg` in `train/metadata.csv` is not `test/1.jpg`."""
        if not os.path.isfile(own := self.full_name(name)) or fit(own, other) is not Fit.NONE:
            return False
        places = (os.path.join(folder, other) for folder in Path(own).parents)
        return any(os.path.isfile(place) and not os.path.samefile(place, own) for place in places)

    @cached_property
    def _folder(self) -> str:
        return os.path.abspath(self.path if is_folder(self.path) else self.path.parent)


def read_caption_file(
    path: str | PathLike[str], *, image_column: str | None = None, caption_column: str | None = None
) -> CaptionFile:
    """Read a file, or a folder with a text file for each image or with `metadata` files.

    The columns are found by their names and content, unless given.
    """
    return read_with_choice(Path(path), Choice(image_column, caption_column))


def read_with_choice(path: Path, choice: Choice) -> CaptionFile:
    file = CaptionFile(path, {}, {}, [])
    records = _read(path, choice, file.notes)
    lists = [caption for record in records for caption in record.captions if isinstance(caption, list)]
    if joined := _are_words(lists):
        file.notes.append("Each list of single words was read as one caption.")
    for record in records:
        _add(file, record, joined)
    if not file.images:
        raise FeatshardError(f"{path}: the {'folder' if is_folder(path) else 'file'} holds no captions.")
    if flagged := sum(entry.flagged for entry in file.images.values()):
        emptied = sum(not entry.captions for entry in file.images.values())
        with_images = f", and with them {counted(emptied, 'image')}" if emptied else ""
        file.notes.append(f"Captions flagged as rejected or precanned: {flagged:,} left out{with_images}.")
    return file


def _read(path: Path, choice: Choice, notes: list[str]) -> list[Record]:
    reader = RowReader(choice)
    try:
        records = list(_of_folder(path, reader) if is_folder(path) else _of_file(path, reader))
    except FormatError as error:
        raise FeatshardError(f"{path}: {error}") from error
    except MissingColumnError as error:
        raise MissingColumnError(f"{path}: {error}", error.option) from None
    notes += [note for note in reader.notes if note not in notes]
    return records


def _of_file(path: Path, reader: RowReader) -> Iterator[Record]:
    if path.suffix.lower() in (".parquet", ".pq") and is_file(path):
        from featshard.captioner.data.parquet_format import read_parquet

        return read_parquet(path, reader)
    text = read_text(path)
    if not text or text.isspace():
        raise FormatError("the file is empty.")
    is_json = path.suffix.lower() in _JSON_SUFFIXES or _JSON_START.match(text)
    return read_json(text, reader) if is_json else read_table(text, reader)


def _of_folder(folder: Path, reader: RowReader) -> list[Record]:
    files = files_under(folder)
    records = []
    for name in filter(_METADATA.fullmatch, files):
        prefix = name.removesuffix(os.path.basename(name))
        for record in _read(folder / name, reader.choice, reader.notes):
            records.append(record._replace(images=[os.path.join(prefix, image) for image in record.images]))
    records = records or list(read_sidecars(folder, files, reader))
    tops = [record.images[0].partition("/")[0] for record in records]
    if len(set(tops)) > 1 and all(top.casefold() in SPLIT_OF_LABEL for top in tops):
        return [record._replace(split=record.split or top) for record, top in zip(records, tops, strict=True)]
    return records


def _are_words(lists: Sequence[list[str]]) -> bool:
    """Lists of captions have spaces in most items, unless the language has none."""
    items = [item for each in lists for item in each]
    phrases = sum(" " in item.strip() for item in items)
    return len(items) > 2 * len(lists) and 10 * phrases < len(items) and not is_unspaced(items)


def _add(file: CaptionFile, record: Record, joined: bool) -> None:
    captions: list[str] = []
    for each in record.captions:
        captions += [each] if isinstance(each, str) else [" ".join(each)] if joined else each
    if max(map(len, captions), default=0) > MAX_CAPTION_CHARACTERS:
        raise FeatshardError(
            f"{file.path}: a caption of {quoted(record.images[0])} is longer than the limit of "
            f"{MAX_CAPTION_CHARACTERS:,} characters."
        )
    for name in record.images:
        entry = file.images.get(name)
        if entry is None:
            entry = file.images[name] = Entry()
        entry.captions += captions
        entry.flagged += record.flagged
        # A few different labels are enough to show a conflict.
        if record.split and record.split not in entry.split_labels and len(entry.split_labels) < 8:
            entry.split_labels += (record.split,)
    if record.declared_id and len(record.images) == 1:
        file.names_by_declared_id[record.declared_id] = record.images[0]
