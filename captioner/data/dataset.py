"""A caption file joined with its splits and with the images of a store."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, compress, islice
from os import PathLike
from pathlib import Path

from featshard.captioner.data.caption_file import CaptionFile, read_with_choice
from featshard.captioner.data.columns import Choice
from featshard.captioner.data.matching import match_images
from featshard.captioner.data.split_labels import SPLITS, Split
from featshard.captioner.data.splits import SplitSource, assign_splits, without_leaks
from featshard.captioner.data.unspaced import is_unspaced, spaced
from featshard.captioner.data.vocabulary import Vocabulary, fitted_min_count
from featshard.captioner.data.words import Caption, split_words
from featshard.store import FeatshardError, FeatureStore
from featshard.store.names import Fit, by_spelling, fit
from featshard.store.sameness import fingerprints
from featshard.store.wording import counted, examples

MAX_UNMATCHED_SHARE = 0.25

_SPLIT_SOURCES: dict[SplitSource, str] = {
    "file": "the caption file",
    "lists": "the lists in --splits",
    "hash": "a stable hash of each image's name (about 80% train, 10% val, 10% test)",
}


@dataclass(frozen=True, slots=True)
class CaptionedImage:
    id: str  # the store's id or, with no store, the caption file's name for the image
    split: Split
    captions: tuple[Caption, ...]  # never empty, and neither is any caption
    texts: tuple[str, ...]  # the same captions as written: the references for `evaluate`


@dataclass(frozen=True)
class MatchReport:
    """Everything that was left out."""

    missing_images: tuple[str, ...]  # named by the caption file, and not in the store
    captions_without_image: int
    images_without_captions: tuple[str, ...]
    images_in_no_list: tuple[str, ...]
    listed_without_captions: tuple[str, ...]
    empty_captions: int
    flagged_captions: int  # marked in the file as rejected or precanned
    copies_of_held_out: tuple[str, ...]  # listed for training or validation, and the same as a later split's image

    def notes(self) -> list[str]:
        lost_captions = counted(self.captions_without_image, "caption")
        named = {
            f"Images not in the store, with {lost_captions}": self.missing_images,
            "Images without captions": self.images_without_captions,
            "Images in no split list": self.images_in_no_list,
            "Listed images that the caption file lacks": self.listed_without_captions,
            "Copies of validation or test images in another split": self.copies_of_held_out,
        }
        notes = [f"{what}: {len(names):,} left out ({examples(names)})." for what, names in named.items() if names]
        if self.empty_captions:
            notes.append(f"Captions without a word: {self.empty_captions:,} left out.")
        return notes


@dataclass(frozen=True)
class Dataset:
    images: tuple[CaptionedImage, ...]  # sorted by id; for an image that has moved, by its first
    split_source: SplitSource
    report: MatchReport
    remarks: tuple[str, ...] = ()  # on how the file was read

    def split(self, split: Split) -> list[CaptionedImage]:
        return [image for image in self.images if image.split == split]

    def word_counts(self, split: Split) -> Counter[str]:
        return Counter(chain.from_iterable(caption for image in self.split(split) for caption in image.captions))

    def min_count(self) -> int:
        """5, or less where that would leave many words unknown."""
        return fitted_min_count(self.word_counts("train"))

    def vocabulary(self, min_count: int | None = None) -> Vocabulary:
        """The words that occur at least `min_count` times in the training split. By default, that fits the data."""
        min_count = self.min_count() if min_count is None else min_count
        vocabulary = Vocabulary.from_counts(self.word_counts("train"), min_count)
        if not vocabulary.words:
            raise FeatshardError(
                f"The vocabulary is empty: no word occurs {counted(min_count, 'time')} in the "
                f"captions of the {counted(len(self.split('train')), 'training image')}."
            )
        return vocabulary

    def notes(self) -> list[str]:
        """Lines for the user: where the splits came from, and what was left out."""
        notes = [f"Splits come from {_SPLIT_SOURCES[self.split_source]}.", *self.remarks, *self.report.notes()]
        notes += [f"The {split} split is empty." for split in SPLITS if not self.split(split)]
        return notes


def load_dataset(
    captions: str | PathLike[str],
    splits: str | PathLike[str] | None = None,
    image_ids: Iterable[str] | None = None,
    *,
    store: FeatureStore | None = None,
    image_column: str | None = None,
    caption_column: str | None = None,
    allow_unmatched: bool = False,
    ignore_folders: bool = False,
    first_rules: bool = False,
) -> Dataset:
    """Read a caption file, split it, and keep the images that are in `store` or among `image_ids`, if given.

    It is an error if more than a quarter of the file's images are not, unless `allow_unmatched`. The store tells
    which images are copies, and these never lie in different splits.

    `first_rules` is for resuming a run of version 0.1, which split by name alone, kept flagged captions, and
    cut words only at spaces and punctuation.
    """
    file = read_with_choice(Path(captions), Choice(image_column, caption_column, keeps_flagged=first_rules))
    assignment = assign_splits(file, None if splits is None else Path(splits), ignore_folders)
    if image_ids is None:
        image_ids = (spellings[0] for spellings in by_spelling(file.images)) if store is None else store.ids()
    known = dict.fromkeys(image_ids)
    matches, missing, advice = match_images(file, known, store, ignore_folders)
    lacking, wanted = [name for name in missing if name in assignment.splits], len(assignment.splits)
    if len(lacking) == wanted or (len(lacking) > MAX_UNMATCHED_SHARE * wanted and not allow_unmatched):
        way_out = "\nIf the store is meant to hold only some of them, pass --allow-unmatched." * (len(lacking) < wanted)
        raise FeatshardError(
            f"{file.path}: {len(lacking):,} of {counted(wanted, 'image')} are not in the store.{advice}\n"
            f"  The file names {examples(lacking)}.\n  The store has {examples(known)}.{way_out}"
        )

    split_of = by_name = {
        image_id: split
        for image_id in sorted(sorted(matches), key=str if store is None else store.first_id)
        if (split := _one_split(file, matches[image_id], assignment.splits))
    }
    if store is not None and not first_rules:
        split_of = without_leaks(by_name, assignment.source, fingerprints(store, by_name))
    remarks = [*file.notes, *filter(None, [advice.strip()])]
    if moved := [image for image, split in split_of.items() if split != by_name[image]]:
        remarks.append(f"Copies of another image: {len(moved):,} joined its split ({examples(moved)}).")
    texts = [[text for name in matches[image_id] for text in file.images[name].captions] for image_id in split_of]
    if by_character := not first_rules and is_unspaced(chain.from_iterable(texts)):
        remarks.append("In captions without spaces between words, each character counts as a word.")
    tokenized = split_words(spaced(text) if by_character else text for text in chain.from_iterable(texts))
    images = []
    for (image_id, split), written in zip(split_of.items(), texts, strict=True):
        words = tuple(islice(tokenized, len(written)))
        if any(words):
            images.append(CaptionedImage(image_id, split, tuple(filter(None, words)), tuple(compress(written, words))))
    if not images:
        raise FeatshardError(f"{file.path}: no image has a caption with a word in it.")

    unlisted = matches.keys() - by_name.keys()
    copies = by_name.keys() - split_of.keys()
    report = MatchReport(
        missing_images=missing,
        captions_without_image=sum(len(file.images[name].captions) for name in missing),
        images_without_captions=tuple(sorted(known.keys() - unlisted - copies - {image.id for image in images})),
        images_in_no_list=tuple(sorted(unlisted)),
        listed_without_captions=assignment.unknown_listed,
        empty_captions=sum(map(len, texts)) - sum(len(image.captions) for image in images),
        flagged_captions=sum(entry.flagged for entry in file.images.values()),
        copies_of_held_out=tuple(sorted(copies)),
    )
    return Dataset(tuple(images), assignment.source, report, tuple(remarks))


def _one_split(file: CaptionFile, names: list[str], splits: dict[str, Split]) -> Split | None:
    found = {splits[name] for name in names if name in splits}
    if len(found) > 1 and all(fit(names[0], name) <= Fit.CASE for name in names):
        raise FeatshardError(f"{file.path}: {examples(names)} are one image, but lie in different splits.")
    return max(found, key=SPLITS.index, default=None)  # copies become one image when all files but one are deleted
