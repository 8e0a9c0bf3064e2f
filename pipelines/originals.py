"""The photograph behind a stored image."""

from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image

from featshard.extract.images import ImageError, decoded, read_image_file
from featshard.store import FeatshardError, ImageInfo
from featshard.store.catalog import content_digest


@contextmanager
def original_photo(
    info: ImageInfo, way_out: str = "Extract its folder again, from where it is now."
) -> Iterator[Image.Image]:
    try:
        data = read_image_file(info.path)
        if content_digest(data) != info.digest:
            raise ImageError(f"not the file that the features of {info.id} were made from")
        with decoded(data) as photo:
            yield photo
    except ImageError as error:
        raise FeatshardError(f"{info.path}: {error}. {way_out}") from error
