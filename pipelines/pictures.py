"""The show job: one image with its stored regions drawn on it."""

import os
from pathlib import Path

from PIL import Image

from featshard.extract.drawing import Box, draw_boxes
from featshard.extract.images import ImageError, decoded, read_image_file
from featshard.store import FeatshardError, FeatureStore, NotFoundError
from featshard.store.catalog import content_digest
from featshard.store.versions import UNLABELLED

CONCEPTS_SHOWN = 8
LEAST_CONCEPT_SCORE = 0.05
LABELS_SHOWN = 12


def show(
    store: str | os.PathLike[str],
    image: str | int,
    output: str | os.PathLike[str],
    *,
    original: str | os.PathLike[str] | None = None,
    labels: int = LABELS_SHOWN,
) -> None:
    """Draw every box, name the `labels` best ones, and list the top concepts. `original` is the image's
    file, if it has moved."""
    with FeatureStore.open(store) as features:
        info = features.image(image)
        boxes = _boxes(features, info.id, labels)
        footer = _concepts(features, info.id)
    path = Path(original or info.path)
    try:
        data = read_image_file(path)
        if content_digest(data).hex() != info.content:
            raise ImageError("not the file that these features were made from")
        with decoded(data) as photo:
            picture = draw_boxes(photo, boxes, footer)
    except ImageError as error:
        raise FeatshardError(f"{path}: {error}. Give the original of {info.id} with --original.") from error
    _save(picture, Path(output), path)


def _boxes(store: FeatureStore, image: str, labels: int) -> list[Box]:
    regions, names = store.get(image, "regions"), store.version("regions").names
    boxes: list[Box] = []
    for index in (-regions["label_scores"]).argsort(kind="stable"):
        words = [names[field][regions[field][index]] for field in ("attributes", "labels") if field in regions]
        is_named = len(boxes) < labels and words[-1] != UNLABELLED
        text = f"{' '.join(words)} {regions['label_scores'][index]:.2f}" if is_named else None
        boxes.append(Box(tuple(regions["boxes"][index].tolist()), text))
    return boxes


def _concepts(store: FeatureStore, image: str) -> list[str]:
    try:
        concepts, names = store.get(image, "concepts"), store.names("concepts", "words")
    except NotFoundError:
        return []
    best = list(zip(concepts["words"], concepts["scores"], strict=True))[:CONCEPTS_SHOWN]
    return [", ".join(f"{names[word]} {score:.2f}" for word, score in best if score >= LEAST_CONCEPT_SCORE)]


def _save(picture: Image.Image, output: Path, original: Path) -> None:
    if output.exists() and output.samefile(original):
        raise FeatshardError(f"{output} is the original photograph. Write the picture somewhere else.")
    if Image.registered_extensions().get(output.suffix.lower()) not in ("PNG", "JPEG", "WEBP"):
        raise FeatshardError(f"{output}: end the name in .png, .jpg or .webp.")
    output.parent.mkdir(parents=True, exist_ok=True)
    picture.save(output)
