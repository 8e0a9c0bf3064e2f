"""Reads a folder whose images each have a text file of the same name."""

import os
from collections.abc import Iterator
from pathlib import Path

from featshard.captioner.data.cells import IMAGE_FILE
from featshard.captioner.data.columns import check_choice
from featshard.captioner.data.records import Record, RowReader, Texts, add_captions
from featshard.captioner.data.text_file import read_text
from featshard.store.errors import FeatshardError
from featshard.store.wording import examples

_SUFFIXES = (".txt", ".caption")


def files_under(folder: Path) -> list[str]:
    """Their paths from the folder, without hidden files."""

    def refuse(error: OSError) -> None:
        raise FeatshardError(f"{error.filename}: {error.strerror}")

    found, seen = [], set()
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        is_new = (real := os.path.realpath(parent)) not in seen
        seen.add(real)
        folders[:] = sorted(name for name in folders if is_new and not name.startswith("."))
        prefix = "".join(f"{part}/" for part in Path(parent).relative_to(folder).parts)
        found += [prefix + name for name in sorted(files) if is_new and not name.startswith(".")]
    return found


def read_sidecars(folder: Path, files: list[str], reader: RowReader) -> Iterator[Record]:
    """Each line is a caption. In a folder with no images, the text files' stems name them."""
    check_choice(reader.choice)
    images: dict[str, list[str]] = {}
    for name in filter(IMAGE_FILE.fullmatch, files):
        for key in (name, os.path.splitext(name)[0]):
            images.setdefault(key, []).append(name)
    alone = []
    for name in files:
        stem, suffix = os.path.splitext(name)
        if suffix.lower() not in _SUFFIXES:
            continue
        if images and stem not in images:
            alone.append(name)
            continue
        captions: Texts = []
        for line in read_text(folder / name).strip().split("\n"):
            if line.strip() or not captions:
                add_captions(line.strip(), captions)
        yield Record(images.get(stem, [stem]), captions)
    if alone:
        reader.notes.append(f"Text files without an image: {len(alone):,} left out ({examples(alone)}).")
