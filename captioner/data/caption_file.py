"""Reads a caption file of any supported format and groups its captions by image."""

import re
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path

from featshard.captioner.data.json_formats import read_json
from featshard.captioner.data.records import FormatError, Record
from featshard.captioner.data.table_formats import read_table
from featshard.captioner.data.text_file import read_text
from featshard.store.errors import FeatshardError
from featshard.store.wording import quoted

MAX_CAPTION_CHARACTERS = 10_000

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_JSON_START = re.compile(r'\s*(?:\[\s*)?\{\s*"')


@dataclass(slots=True)
class Entry:
    captions: list[str] = field(default_factory=list)  # as written, empty ones too
    split_labels: tuple[str, ...] = ()  # as written; more than one if the image's rows differ


@dataclass(frozen=True)
class CaptionFile:
    path: Path
    images: dict[str, Entry]  # by the file's own names for them
    names_by_declared_id: dict[str, str]  # where the file has ids, as COCO's and Karpathy's do

    def declared_ids(self) -> dict[str, str]:
        if not self.names_by_declared_id:
            raise FeatshardError(f"{self.path} gives its images no ids. Karpathy's and COCO's files do.")
        return self.names_by_declared_id

    def references(self) -> dict[str, list[str]]:
        """Each image's captions, without the empty ones."""
        return {name: list(filter(str.strip, entry.captions)) for name, entry in self.images.items()}


def read_caption_file(path: str | PathLike[str]) -> CaptionFile:
    file = CaptionFile(Path(path), {}, {})
    text = read_text(file.path)
    if not text or text.isspace():
        raise FeatshardError(f"{file.path}: the file is empty.")
    is_json = file.path.suffix.lower() in _JSON_SUFFIXES or _JSON_START.match(text)
    try:
        for record in read_json(text) if is_json else read_table(text):
            _add(file, record)
    except FormatError as error:
        raise FeatshardError(f"{file.path}: {error}") from error
    if not file.images:
        raise FeatshardError(f"{file.path}: the file holds no captions.")
    return file


def _add(file: CaptionFile, record: Record) -> None:
    name = record.image.strip()
    if max(map(len, record.captions), default=0) > MAX_CAPTION_CHARACTERS:
        raise FormatError(
            f"a caption of {quoted(name)} is longer than the limit of {MAX_CAPTION_CHARACTERS:,} characters."
        )
    entry = file.images.get(name)
    if entry is None:
        entry = file.images[name] = Entry()
    entry.captions += record.captions
    # A few different labels are enough to show a conflict.
    if record.split and record.split not in entry.split_labels and len(entry.split_labels) < 8:
        entry.split_labels += (record.split,)
    if record.declared_id:
        file.names_by_declared_id[record.declared_id] = name
