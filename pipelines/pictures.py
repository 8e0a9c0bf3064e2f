"""The show job: one image with its stored regions drawn on it."""

from pathlib import Path

from PIL import Image

from featshard.extract.concepts.recipe import PARTS_OF_SPEECH
from featshard.extract.drawing import Box, draw_boxes
from featshard.pipelines.originals import original_photo
from featshard.pipelines.paths import PathLike, user_path
from featshard.store import FeatshardError, FeatureStore, NotFoundError
from featshard.store.diff import MATCHING_IOU, box_iou
from featshard.store.records import Arrays
from featshard.store.versions import UNLABELLED

CONCEPTS_SHOWN = 8
LEAST_CONCEPT_SCORE = 0.05
CONTENT_WORDS = ("noun", "verb", "adjective")
LABELS_SHOWN = 12


def show(
    store: PathLike,
    image: str | int,
    output: PathLike,
    *,
    original: PathLike | None = None,
    labels: int = LABELS_SHOWN,
) -> None:
    """Draw every box, name the `labels` best ones, and list the top concepts. `original` is the image's
    file, if it has moved."""
    with FeatureStore.open(store) as features:
        info = features.image(image)
        concepts = _concepts(features, info.id)
        boxes, footer = _boxes(features, info.id, concepts, labels), _footer(features, concepts)
    info = info._replace(path=user_path(original or info.path))
    with original_photo(info, "Give the image's file with --original.") as photo:
        picture = draw_boxes(photo, boxes, footer)
    _save(picture, user_path(output), info.path)


def _concepts(store: FeatureStore, image: str) -> Arrays:
    try:
        return store.get(image, "concepts")
    except NotFoundError:
        return {}


def _boxes(store: FeatureStore, image: str, concepts: Arrays, labels: int) -> list[Box]:
    regions, names = store.get(image, "regions"), store.version("regions").names
    boxes: list[Box] = []
    for index in (-regions["label_scores"]).argsort(kind="stable"):
        corners = regions["boxes"][index]
        words = [names[field][regions[field][index]] for field in ("attributes", "labels") if field in regions]
        if "attributes" in concepts:
            overlaps = box_iou(corners[None], concepts["boxes"])[0]  # the regions may have been made again since
            if overlaps.max(initial=0) >= MATCHING_IOU:
                words.insert(0, store.names("concepts", "attributes")[concepts["attributes"][overlaps.argmax()]] + "*")
        is_named = len(boxes) < labels and words[-1] != UNLABELLED
        text = f"{' '.join(words)} {regions['label_scores'][index]:.2f}" if is_named else None
        boxes.append(Box(tuple(corners.tolist()), text))
    return boxes


def _footer(store: FeatureStore, concepts: Arrays) -> list[str]:
    if not concepts:
        return []
    names = store.version("concepts").names
    parts = names.get(PARTS_OF_SPEECH)
    telling = [
        f"{names['words'][word]} {score:.2f}"
        for word, score in zip(concepts["words"], concepts["scores"], strict=True)
        if score >= LEAST_CONCEPT_SCORE and (not parts or parts[word] in CONTENT_WORDS)
    ]
    note = ["* weakly supervised: learned from captions, not from labelled boxes"] if "attributes" in concepts else []
    return [", ".join(telling[:CONCEPTS_SHOWN]), *note]


def _save(picture: Image.Image, output: Path, original: Path) -> None:
    if output.exists() and output.samefile(original):
        raise FeatshardError(f"{output} is the original photograph. Write the picture somewhere else.")
    if Image.registered_extensions().get(output.suffix.lower()) not in ("PNG", "JPEG", "WEBP"):
        raise FeatshardError(f"{output}: end the name in .png, .jpg or .webp.")
    output.parent.mkdir(parents=True, exist_ok=True)
    picture.save(output)
