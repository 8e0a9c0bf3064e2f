"""Pairs the images of a caption file with those of a store."""

from collections import defaultdict
from collections.abc import Collection

from featshard.captioner.data.caption_file import CaptionFile
from featshard.captioner.data.image_finder import ImageFinder, agrees
from featshard.store.errors import AmbiguousNameError
from featshard.store.wording import examples, quoted


def match_images(file: CaptionFile, image_ids: Collection[str]) -> dict[str, list[str]]:
    """For each image that has captions, the name or names that the file gives it."""
    finder = ImageFinder(image_ids, "the store")
    claims = defaultdict(list)
    for name in file.images:
        if (image_id := finder.find(name, file.path)) is not None:
            claims[image_id].append(name)
    return {
        image_id: names if len(names) == 1 else _rightful(names, image_id, file) for image_id, names in claims.items()
    }


def _rightful(names: list[str], image_id: str, file: CaptionFile) -> list[str]:
    """With only dogs/1.jpg in the store, the captions of cats/1.jpg must not go to it as well."""
    agreeing = [name for name in names if agrees(name, image_id)]
    if not agreeing:
        raise AmbiguousNameError(
            f"{file.path}: {examples(names)} all fit the store's image {quoted(image_id)}. "
            "Use the store's ids in the caption file."
        )
    return agreeing
