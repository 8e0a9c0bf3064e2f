"""Assigns a caption file's images to the training, validation and test splits."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from featshard.captioner.data.caption_file import CaptionFile
from featshard.captioner.data.split_labels import SPLIT_OF_LABEL, SPLITS, Split
from featshard.captioner.data.text_file import read_text
from featshard.store.errors import FeatshardError
from featshard.store.names import NameFinder, as_path, file_name, stem_number, without_extension
from featshard.store.presence import is_folder
from featshard.store.wording import examples, quoted

SplitSource = Literal["file", "lists", "hash"]

_LIST_NAME = re.compile(rf"(?:flickr_?\d+k\.)?({'|'.join(SPLIT_OF_LABEL)})(?:images)?\.txt")
_SPLIT_BY_TENTH: tuple[Split, ...] = ("test", "val", *("train",) * 8)


class Assignment(NamedTuple):
    source: SplitSource
    splits: dict[str, Split]  # by the caption file's names; without images that are in no list
    unknown_listed: tuple[str, ...] = ()


def assign_splits(file: CaptionFile, lists_folder: Path | None, ignore_folders: bool) -> Assignment:
    if lists_folder is not None:
        return _from_lists(file, lists_folder, ignore_folders)
    if any(entry.split_labels for entry in file.images.values()):
        return Assignment("file", {name: _from_labels(file, name) for name in file.images})
    return Assignment("hash", {name: _from_hash(name) for name in file.images})


def without_leaks(splits: dict[str, Split], source: SplitSource, contents: Mapping[str, bytes]) -> dict[str, Split]:
    """With each photograph in one split. A hash gives all copies the split of the first. The user's own splits are
    not changed: a test image's copies are left out of the other two, and a validation image's out of training."""
    copies = defaultdict(list)
    for image in splits:
        copies[contents[image]].append(image)
    kept: dict[str, Split] = {}
    for images in copies.values():
        if source == "hash":
            kept |= dict.fromkeys(images, splits[images[0]])
        else:
            most_held_out = max((splits[image] for image in images), key=SPLITS.index)
            kept |= {image: most_held_out for image in images if splits[image] == most_held_out}
    return {image: kept[image] for image in splits if image in kept}


def _from_hash(name: str) -> Split:
    """Of what stays the same when an image is moved, converted, or renamed from COCO 2014 to 2017."""
    stem = without_extension(file_name(as_path(name.casefold())))
    number = stem_number(stem)
    digest = hashlib.sha256((stem if number is None else str(number)).encode(errors="replace")).digest()
    return _SPLIT_BY_TENTH[int.from_bytes(digest[:8]) % len(_SPLIT_BY_TENTH)]


def _from_labels(file: CaptionFile, name: str) -> Split:
    labels = file.images[name].split_labels
    splits = {SPLIT_OF_LABEL.get(label.casefold()) for label in labels}
    if len(splits) == 1 and (split := splits.pop()):
        return split
    raise FeatshardError(
        f"{file.path}: image {quoted(name)} needs one split of train, val and test, and has {examples(labels)}."
    )


def _from_lists(file: CaptionFile, folder: Path, ignore_folders: bool) -> Assignment:
    finder = NameFinder(file.images, file.path, ignore_folders=ignore_folders)
    splits: dict[str, Split] = {}
    unknown = []
    for path, split in _find_lists(folder).items():
        for line in read_text(path).split("\n"):
            listed = line.strip().rstrip(",;").strip('"')  # as a spreadsheet saves one column
            if not listed:
                continue
            name = finder.find(listed, path)
            if name is None:
                unknown.append(listed)
            elif splits.setdefault(name, split) != split:
                raise FeatshardError(f"{path}: {quoted(listed)} is in the {splits[name]} list too.")
    # Either side may be a small part of the other, but then most of the smaller side matches.
    if not splits or len(splits) < min(len(file.images), len(splits) + len(unknown)) / 2:
        raise FeatshardError(
            f"{folder}: the lists do not fit {file.path}. They name {examples(unknown)}; "
            f"the captions are for {examples([name for name in file.images if name not in splits])}."
            f"{finder.folder_advice(unknown)}"
        )
    return Assignment("lists", splits, tuple(unknown))


def _find_lists(folder: Path) -> dict[Path, Split]:
    if not is_folder(folder):
        raise FeatshardError(f"{folder}: not a folder.")
    by_label: dict[str, Path] = {}
    for path in sorted(folder.iterdir()):
        if match := _LIST_NAME.fullmatch(path.name.casefold()):
            label = match[1] if match[1] == "restval" else SPLIT_OF_LABEL[match[1]]
            if by_label.setdefault(label, path) != path:
                raise FeatshardError(
                    f"{folder}: both {by_label[label].name} and {path.name} could be the {label} list. Keep one."
                )
    if "train" not in by_label:
        raise FeatshardError(
            f"{folder}: found no list of training images. Expected train.txt, val.txt and test.txt, "
            "or Flickr_8k.trainImages.txt, Flickr_8k.devImages.txt and Flickr_8k.testImages.txt."
        )
    return {path: SPLIT_OF_LABEL[label] for label, path in by_label.items()}
