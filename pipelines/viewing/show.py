"""The show job: one image with its stored regions drawn on it."""

from itertools import islice

from PIL import Image

from featshard.pipelines.paths import PathLike, user_path
from featshard.pipelines.viewing.drawing import Box, draw_boxes
from featshard.pipelines.viewing.findings import WEAK_MARK, describe
from featshard.pipelines.viewing.photo_files import original_photo
from featshard.store import FeatshardError, FeatureStore
from featshard.store.outputs import Output
from featshard.store.presence import exists

CONCEPTS_SHOWN = 8
LABELS_SHOWN = 12


def show(
    store: PathLike,
    image: str | int,
    output: PathLike,
    *,
    original: PathLike | None = None,
    labels: int = LABELS_SHOWN,
    feature_set: str | None = None,
    overwrite: bool = False,
) -> None:
    """Draw every box, name the `labels` best ones, and list the top concepts. `original` is the image's
    file, if it has moved."""
    features, place = FeatureStore.open(store), user_path(output)
    info, moved_to = features.image(image), None if original is None else user_path(original)
    if not (path := moved_to or info.path):
        raise FeatshardError(
            f"{info.id} was imported without its photograph. Run `featshard link`, or give --original."
        )
    if exists(place) and exists(path) and place.samefile(path):
        raise FeatshardError(f"{place} is the original photograph. Write the picture somewhere else.")
    if Image.registered_extensions().get(place.suffix.lower()) not in ("PNG", "JPEG", "WEBP"):
        raise FeatshardError(f"{place}: end the name in .png, .jpg or .webp.")
    target = Output(place, overwrite=overwrite, photographs_of=features)
    regions, concepts, has_weak_attributes = describe(features, info.id, feature_set)
    boxes = [
        Box(corners, f"{name} {score:.2f}" if name and rank < labels else None)
        for rank, (corners, name, score) in enumerate(regions)
    ]
    footer = (
        [", ".join(f"{word} {score:.2f}" for word, score in islice(concepts.items(), CONCEPTS_SHOWN))]
        if concepts
        else []
    )
    if has_weak_attributes:
        footer.append(f"{WEAK_MARK} weakly supervised: learned from captions, not from labelled boxes")
    with original_photo(info, "Give the image's file with --original.", moved_to=moved_to) as photo:
        picture = draw_boxes(photo, boxes, footer)
    with target.draft() as draft:
        picture.save(draft)
