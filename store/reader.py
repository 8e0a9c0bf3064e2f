"""Reads a store. Takes no lock, needs no write permission and keeps no file open."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from featshard.store.backends.opening import Location, open_storage
from featshard.store.backends.storage import Storage
from featshard.store.errors import DamagedStoreError, NotFoundError
from featshard.store.layout.catalog import Catalog
from featshard.store.layout.records import Arrays
from featshard.store.layout.versions import Version
from featshard.store.names import escaped
from featshard.store.removal_watch import RemovalWatch
from featshard.store.snapshot import Failure, Snapshot, folded, on_latest

ImageName = str | int


class ImageInfo(NamedTuple):
    id: str
    width: int  # of the upright original, like the boxes
    height: int
    path: Path | None  # where the file was when it was last extracted; imported features have none
    digest: bytes  # the first half of the file's SHA-256, or of an imported id and its features


class FeatureStore:
    """The images that a store held when it was opened, whatever is added meanwhile, without those removed since.

    An image is named by its id, or by its file name, stem or COCO number where only one image fits.
    The names that it had before its file was moved find it too.
    A group is named by its name, for its current version, or by a version's id.
    It is safe to share between threads, to fork and to pickle.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self._opened = snapshot  # decides which images and versions there are
        self._files = snapshot  # says where their records lie, and moves on when vacuum has moved them
        self._watch: RemovalWatch | None = None  # a job or a request that brings its own snapshot needs none

    @classmethod
    def open(
        cls,
        location: Location | Storage,
        *,
        token: str | None = None,
        cache: Location | None = None,
        cache_gigabytes: float | None = None,
    ) -> Self:
        """Open a folder, or the URL of `featshard serve`. For a URL, `token` defaults to FEATSHARD_TOKEN, and
        the folder `cache` keeps up to `cache_gigabytes` (20) of what has been fetched."""
        store = cls(on_latest(Snapshot(open_storage(location, token, cache, cache_gigabytes)), Snapshot.loaded))
        store._watch = RemovalWatch(store._opened)
        return store

    @classmethod
    def of(cls, store: "Location | FeatureStore") -> "FeatureStore":
        """For functions that take an open store as well as its location."""
        return store if isinstance(store, FeatureStore) else cls.open(store)

    def refresh(self) -> bool:
        """Take in what was published since opening. True if anything was."""
        newer = self._opened.newer()
        if newer:
            self._opened = self._files = on_latest(newer, Snapshot.loaded)
        return newer is not None

    def close(self) -> None:
        """Free the index. Arrays that were handed out stay valid."""
        self._opened = self._files = Snapshot(self._opened.storage, self._opened.manifest)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __len__(self) -> int:
        catalog, removed = self._present()
        return len(catalog) - (0 if removed is None else int(removed.sum()))

    def __iter__(self) -> Iterator[str]:
        return self.ids()

    def __contains__(self, image: ImageName) -> bool:
        try:
            self.position(image)
        except NotFoundError:
            return False
        return True

    @property
    def location(self) -> str:
        """Its folder or URL."""
        return self._opened.location

    @property
    def snapshot(self) -> Snapshot:
        """For featshard's own jobs, which need the manifest and the index."""
        return self._opened

    def groups(self, kind: str | None = None) -> list[str]:
        """All of them, or those of one kind, such as "grid", in every set."""
        return [group for group in self._opened.manifest.current if kind in (None, self.version(group).kind)]

    def version(self, group: str) -> Version:
        """A group's recipe, fields and names. Its `id` goes on naming it after a newer version is made."""
        manifest = self._opened.manifest
        return manifest.series[manifest.version_id(group)].version

    def names(self, group: str, field: str) -> list[str]:
        """The name of each id that a field can hold."""
        names = self.version(group).names
        if field not in names:
            raise NotFoundError(f"{group} has no names for {field!r}. It has them for: {', '.join(names) or 'none'}.")
        return list(names[field])

    def ids(self, group: str | None = None) -> Iterator[str]:
        """Every image's id, or only those that have `group`, in the order in which they were added."""
        catalog, removed = self._present()
        return catalog.ids() if group is None and removed is None else map(catalog.id, self.positions(group).tolist())

    def old_ids(self) -> dict[str, str]:
        """For each id that an image gave up when its file was moved, and that no other has taken, its id now."""
        catalog, removed = self._present()
        return {
            old_id: catalog.id(position)
            for old_id, position in catalog.old_ids()
            if (removed is None or not removed[position]) and catalog.position(old_id) is None
        }

    def first_id(self, image: ImageName) -> str:
        """The id under which it was first stored. Sorting by this gives an order that no move changes."""
        return self._catalog().first_id(self.position(image))

    def positions(self, group: str | None = None) -> NDArray[np.intp]:
        """The places in `ids()` of every image, or of those that have `group`."""
        if group is None:
            return self._still_there(np.arange(len(self._catalog())))
        keys = self._catalog().keys(self.version(group))
        places = self._following_files(group, lambda files, version_id: files.locations(version_id).find(keys))
        return self._still_there(np.flatnonzero(places >= 0))

    def position(self, image: ImageName) -> int:
        return _resolve(*self._present(), image)

    def ids_at(self, positions: Iterable[int]) -> list[str]:
        return list(map(self._catalog().id, positions))

    def ids_containing(self, text: str) -> NDArray[np.intp]:
        """The positions of the ids that have this text, in whatever case."""
        return self._still_there(np.flatnonzero(np.strings.find(self._opened.folded_ids, folded(text)) >= 0))

    def batch_bytes(self, images: Iterable[ImageName], group: str) -> int:
        """The most that `batch` would give, without reading it."""
        images = list(images)
        return len(images) * self.version(group).largest_record(self.most_rows(images, group))

    def most_rows(self, images: Iterable[ImageName], group: str) -> int:
        """The most regions or concepts that one of these images has, without reading them."""
        return self._on_records(images, group, lambda files, version_id, at: int(at["rows"].max(initial=0)))

    def image(self, image: ImageName) -> ImageInfo:
        catalog, removed = self._present()
        entry = catalog.entry(_resolve(catalog, removed, image))
        path = entry.source.path_of(entry.id)
        return ImageInfo(entry.id, entry.width, entry.height, path, entry.content)

    def failures(self) -> list[Failure]:
        """The inputs that failed when they were last tried, with the reasons."""
        return on_latest(self._opened, Snapshot.failures)

    def get(self, image: ImageName, group: str) -> Arrays:
        """One image's arrays, by field."""
        return self.get_many([image], group)[0]

    def get_many(self, images: Iterable[ImageName], group: str) -> list[Arrays]:
        """Like `get` for each, in one read."""
        return self._on_records(images, group, Snapshot.read_batch).records()

    def batch(self, images: Iterable[ImageName], group: str) -> Arrays:
        """The images' arrays, stacked and zero-padded, and "count": each image's number of regions or
        concepts (1 for a grid or a global vector)."""
        return self._on_records(images, group, Snapshot.read_batch).arrays()

    def _on_records[T](self, images: Iterable[ImageName], group: str, work: Callable[[Snapshot, str, Any], T]) -> T:
        if isinstance(images, str):
            raise TypeError("batch() and get_many() take a list of images; get() takes one.")
        catalog, removed = self._present()
        positions = [_resolve(catalog, removed, image) for image in images]
        return self._following_files(
            group, lambda files, version_id: work(files, version_id, _locate(files, version_id, catalog, positions))
        )

    def _present(self) -> tuple[Catalog, NDArray[np.bool_] | None]:
        """The catalog, and which of its images have been removed since, if any."""
        while True:
            opened, catalog = self._opened, self._catalog()
            if opened is self._opened:  # or else it was refreshed meanwhile
                return catalog, self._watch.removed_from(opened) if self._watch else None

    def _still_there(self, positions: NDArray[np.intp]) -> NDArray[np.intp]:
        _, removed = self._present()
        return positions if removed is None else positions[~removed[positions]]

    def _catalog(self) -> Catalog:
        while True:
            opened = self._opened
            try:
                return opened.catalog
            except DamagedStoreError:
                if not self.refresh() and self._opened is opened:
                    raise

    def _following_files[T](self, group: str, work: Callable[[Snapshot, str], T]) -> T:
        """Run `work`, and again on the present files if vacuum has removed one that it needs."""
        version_id, known = self._opened.manifest.version_id(group), self._files

        def attempt(files: Snapshot) -> T:
            if files is not known:
                self._files = files
            return work(files, files.manifest.version_id(version_id))

        return on_latest(known, attempt)


def _resolve(catalog: Catalog, removed: NDArray[np.bool_] | None, image: ImageName) -> int:
    position = catalog.resolve(escaped(image) if isinstance(image, str) else image)
    if removed is not None and removed[position]:
        raise _was_removed(image)
    return position


def _was_removed(image: ImageName) -> NotFoundError:
    return NotFoundError(f"The image {image!r} has been removed from the store.")


def _locate(files: Snapshot, version_id: str, catalog: Catalog, positions: list[int]) -> NDArray[Any]:
    version, locations = files.manifest.series[version_id].version, files.locations(version_id)
    places = locations.find(catalog.keys(version, positions))
    for index in np.flatnonzero(places < 0):
        # The file may have been edited since opening, and vacuum may have dropped the old record.
        image_id = catalog.id(positions[index])
        if (position := files.catalog.position_since(catalog.slots.of_images[positions[index]], image_id)) is None:
            raise _was_removed(image_id)
        places[index] = locations.find(files.catalog.keys(version, [position]))[0]
        if places[index] < 0:
            if files.manifest.current[version.group] != version_id:
                raise NotFoundError(f"{image_id} has no record in {version_id}, an earlier version of {version.group}.")
            raise NotFoundError(
                f"{image_id} has no {version.group} in this store. Add it with extract, import or add_features."
            )
    return locations.entries[places]
