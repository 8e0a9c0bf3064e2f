"""The train-concepts job. It works from stored features, without the images."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from featshard.captioner.data import CaptionedImage, load_dataset
from featshard.captioner.data.parts_of_speech import parts_of_speech
from featshard.compute.resources import Device
from featshard.compute.runtime import Runtime
from featshard.extract.concepts import training
from featshard.extract.concepts.detector import ConceptDetector, save_detector
from featshard.extract.concepts.quality import Quality, measure_quality
from featshard.extract.concepts.recipe import ADJECTIVE, ConceptRecipe, Description
from featshard.pipelines.concepts.writing import write_concepts
from featshard.pipelines.paths import PathLike
from featshard.pipelines.reporting import Reporter
from featshard.pipelines.viewing.photo_files import refuse_changed_photographs
from featshard.store import FeatshardError, FeatureStore
from featshard.store.layout.records import Arrays
from featshard.store.layout.versions import group_name
from featshard.store.threads import map_ahead
from featshard.store.writer import open_writer

MOST_WORDS = 1000
FEWEST_IMAGES_OF_A_WORD = 3


@dataclass(frozen=True)
class ConceptReport:
    version: str
    words: int
    learned_from: int
    written: int
    validation: Quality
    frequency_baseline: Quality
    seconds: float


def train_concepts(
    store: PathLike,
    captions: PathLike,
    *,
    splits: PathLike | None = None,
    feature_set: str | None = None,
    source: Literal["regions", "grid"] | None = None,
    words: int = MOST_WORDS,
    image_column: str | None = None,
    caption_column: str | None = None,
    ignore_folders: bool = False,
    allow_unmatched: bool = False,
    allow_changed: bool = False,
    device: Device = "auto",
    reporter: Reporter | None = None,
) -> ConceptReport:
    """Train a detector of caption words on the training split, calibrate it on the validation split,
    and make its output for every image the store's current concepts. Earlier versions stay."""
    started, reporter = time.monotonic(), reporter or Reporter()
    if source not in ("regions", "grid", None) or not 1 <= words <= MOST_WORDS:
        raise FeatshardError(f"Concepts are trained on regions or grid, for 1 to {MOST_WORDS:,} words.")
    runtime = Runtime.choose(device, "auto")
    with open_writer(store) as writer:
        features = FeatureStore(writer.snapshot())
        source = source or ("grid" if group_name(feature_set, "grid") in features.groups() else "regions")
        group = group_name(feature_set, source)
        dataset = load_dataset(
            captions,
            splits,
            features.ids(group),
            store=features,
            image_column=image_column,
            caption_column=caption_column,
            ignore_folders=ignore_folders,
            allow_unmatched=allow_unmatched,
        )
        if not allow_changed:
            refuse_changed_photographs(features, (image.id for image in dataset.images))
        for note in dataset.notes():
            reporter.message(note)
        train, val = dataset.split("train"), dataset.split("val")
        vocabulary = _frequent_words(train, words)
        if not (val and vocabulary):
            raise FeatshardError(
                f"{captions} is too small: it has {len(train):,} training and {len(val):,} validation images. "
                f"Concepts need a validation image, and a word used for {FEWEST_IMAGES_OF_A_WORD} training images."
            )
        description = _describe(features, group, vocabulary, train)
        contents = [features.image(image.id).digest for image in train]
        folds = {content: rank % training.FOLDS for rank, content in enumerate(sorted(set(contents)))}
        train_examples, val_examples = (_examples(features, group, images, vocabulary) for images in (train, val))
        tensors = training.fit(
            train_examples,
            torch.tensor([folds[content] for content in contents]),
            val_examples,
            runtime,
            lambda step, steps: reporter.progress("Training", step, steps),
        )
        recipe = save_detector(writer.scratch / "detector", description, tensors, folds)
        scores = word_scores(features, recipe, val)
        written = write_concepts(writer, recipe, reporter)
    present, frequency = val_examples.present.numpy(), train_examples.present.numpy().mean(axis=0)
    qualities = (
        measure_quality(each, present, description.parts_of_speech)
        for each in (scores, np.broadcast_to(frequency, present.shape))
    )
    version, seconds = recipe.version().id, time.monotonic() - started
    return ConceptReport(version, len(vocabulary), len(folds), written, next(qualities), next(qualities), seconds)


def word_scores(store: FeatureStore, recipe: ConceptRecipe, images: Sequence[CaptionedImage]) -> NDArray[np.float32]:
    """(images, words): every word's score, of which a store keeps only the best."""
    detector, source = ConceptDetector(recipe), recipe.description.inputs[recipe.description.source].id
    return np.stack([detector.scores(store.get(each.id, source), store.image(each.id).digest)[0] for each in images])


def words_present(images: Sequence[CaptionedImage], vocabulary: Sequence[str]) -> NDArray[np.bool_]:
    columns = {word: column for column, word in enumerate(vocabulary)}
    present = np.zeros((len(images), len(vocabulary)), bool)
    for row, image in zip(present, images, strict=True):
        row[[columns[word] for word in _words_of(image) if word in columns]] = True
    return present


def _words_of(image: CaptionedImage) -> set[str]:
    return set().union(*image.captions)


def _frequent_words(images: Sequence[CaptionedImage], most: int) -> list[str]:
    counts = Counter(word for image in images for word in _words_of(image))
    frequent = [word for word, count in counts.items() if count >= FEWEST_IMAGES_OF_A_WORD]
    return sorted(frequent, key=lambda word: (-counts[word], word))[:most]


def _describe(store: FeatureStore, group: str, words: list[str], train: Sequence[CaptionedImage]) -> Description:
    parts, source = (
        parts_of_speech(words, (caption for image in train for caption in image.captions)),
        store.version(group),
    )
    regions = group_name(source.feature_set, "regions")
    finds_attributes = (
        ADJECTIVE in parts
        and regions in store.groups()
        and store.version(regions).has_field("boxes")
        and "attributes" not in store.version(regions).names
        and set(store.ids(group)) <= set(store.ids(regions))
    )
    inputs = {source.kind: source} | ({"regions": store.version(regions)} if finds_attributes else {})
    return Description(words, parts, source.kind, inputs, finds_attributes)


def _examples(
    store: FeatureStore, group: str, images: Sequence[CaptionedImage], words: Sequence[str]
) -> training.Examples:
    def read(batches: Iterable[Tensor]) -> Iterator[Arrays]:
        ids = ([images[position].id for position in positions.tolist()] for positions in batches)
        return map_ahead(lambda each: store.batch(each, group), ids, threads=1, ahead=1)

    return training.Examples(read, torch.from_numpy(words_present(images, words)))
