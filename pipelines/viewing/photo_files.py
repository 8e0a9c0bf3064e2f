"""The photograph behind a stored image."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image

from featshard.extract.images import ImageError, decoded, read_image_file
from featshard.pipelines.extraction.scanning import printable
from featshard.store import FeatshardError, FeatureStore, ImageInfo
from featshard.store.backends.opening import is_url
from featshard.store.layout.catalog import ImageEntry, content_digest
from featshard.store.snapshot import Failure
from featshard.store.stamps import file_stamp
from featshard.store.wording import examples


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
        raise FeatshardError(f"{info.id} was imported, and has no photograph until `featshard link` gives it one.")
    try:
        data = read_image_file(path)
        if info.path and content_digest(data) != info.digest:
            raise ImageError(f"not the file that the features of {info.id} were made from")
        with decoded(data, enough_side) as photo:
            yield photo
    except ImageError as error:
        raise FeatshardError(f"{path}: {error}. {way_out}") from error


def changed_photographs(store: FeatureStore, ids: Iterable[str]) -> list[Failure]:
    """A failure for each of these images whose file has been edited or replaced since it was extracted. Only files
    with a new stamp are read. One that is absent or unreadable, or on a service's machine, has not changed."""
    if is_url(store.location):
        return []
    catalog = store.snapshot.catalog
    entries = (catalog.entry(catalog.resolve(image)) for image in ids)
    reason = "it has changed since extraction; `featshard extract` on its folder brings its features up to date"
    return [
        Failure(entry.id, printable(str(path)), reason)
        for entry in entries
        if (path := entry.source.path_of(entry.id)) and _has_changed(store, entry, path)
    ]


def _has_changed(store: FeatureStore, entry: ImageEntry, path: Path) -> bool:
    if file_stamp(str(path)) == entry.stamp:
        return False
    try:
        content = content_digest(read_image_file(path))
    except ImageError:
        return False
    if content == entry.content:
        return False
    # A folder that was refilled and extracted under another --name holds that name's photographs now.
    catalog, sources = store.snapshot.catalog, store.snapshot.manifest.sources
    inside = entry.id.removeprefix(entry.source.name)
    others = (catalog.position(each.name + inside) for each in sources if each.folder == entry.source.folder)
    return all(position is None or catalog.entry(position).content != content for position in others)


def refuse_changed_photographs(store: FeatureStore, images: Iterable[str]) -> None:
    """Before training, since their captions may describe the new pictures."""
    if changed := [each.id for each in changed_photographs(store, images)]:
        raise FeatshardError(
            f"Photographs that have changed since extraction: {len(changed):,} ({examples(changed)}). Run "
            "`featshard extract` on their folder, or pass --allow-changed if the captions still fit the earlier ones."
        )
