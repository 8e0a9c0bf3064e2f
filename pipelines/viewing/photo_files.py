"""The photograph behind a stored image."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image

from featshard.extract.images import ImageError, decoded, read_image_file
from featshard.store import FeatshardError, ImageInfo
from featshard.store.layout.catalog import content_digest


@contextmanager
def original_photo(
    info: ImageInfo,
    way_out: str = "Extract its folder again, from where it is now.",
    *,
    moved_to: Path | None = None,
    enough_side: int | None = None,
) -> Iterator[Image.Image]:
    """Only ever the very file that the features were made from, unless they were imported."""
    if (path := moved_to or info.path) is None:
        raise FeatshardError(f"{info.id} was imported, so the store does not know its photograph.")
    try:
        data = read_image_file(path)
        if info.path and content_digest(data) != info.digest:
            raise ImageError(f"not the file that the features of {info.id} were made from")
        with decoded(data, enough_side) as photo:
            yield photo
    except ImageError as error:
        raise FeatshardError(f"{path}: {error}. {way_out}") from error
