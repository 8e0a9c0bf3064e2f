"""Finds what a user means by names of images and of folders."""

import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property

from featshard.store.errors import AmbiguousNameError, NotFoundError
from featshard.store.names import as_path, escaped, without_extension
from featshard.store.snapshot import Snapshot
from featshard.store.wording import quoted


class Selection:
    """A name is an image's, as everywhere; or the folder that ids begin with; or the path of a file or folder that
    images came from. Inputs that only ever failed are found too, since the store lists their names."""

    def __init__(self, snapshot: Snapshot, names: Iterable[str]) -> None:
        self._snapshot, self._catalog = snapshot, snapshot.catalog
        self.positions: set[int] = set()
        self.failed: set[str] = set()  # ids
        self.unknown = [name for name in names if not self._add(name)]

    def _add(self, name: str) -> bool:
        given = escaped(name)
        ids = [given] if self._is_known(given) else self._in_folder(given)
        if ids and ids != [given] and not given.endswith("/"):
            self._refuse_if_an_image_too(given)
        if ids := ids or self._at_path(name):
            self.positions.update(at for each in ids if (at := self._catalog.position(each)) is not None)
            self.failed.update(self._failed_ids.intersection(ids))
        elif (position := self._image(given)) is not None:
            self.positions.add(position)
        else:
            return False
        return True

    def _is_known(self, image_id: str) -> bool:
        return image_id in self._failed_ids or self._catalog.position(image_id) is not None

    def _image(self, name: str) -> int | None:
        try:
            position = None if name.endswith("/") else self._catalog.resolve(name)
        except AmbiguousNameError:
            raise
        except NotFoundError:
            return None
        return position

    def _refuse_if_an_image_too(self, folder: str) -> None:
        if (position := self._image(folder)) is not None:
            raise AmbiguousNameError(
                f"{quoted(folder)} fits both a folder and the image {self._catalog.id(position)}. "
                "End the folder with a slash, or give the image's full id."
            )

    def _in_folder(self, name: str) -> list[str]:
        if without_extension(name) != name:  # it is seldom a folder, and listing them takes a while in a large store
            with suppress(NotFoundError):
                self._catalog.resolve(name)
                return []
        return [image for ids in self._folders.get(as_path(name).rstrip("/"), ()) for image in ids]

    def _at_path(self, name: str) -> list[str]:
        """A bare name is no path: what it means must not depend on the current folder."""
        if "/" not in name or "\0" in name:
            return []
        folder, last = os.path.split(os.path.abspath(os.path.expanduser(name)))
        paths = {os.path.join(os.path.realpath(folder), last), os.path.realpath(os.path.join(folder, last))}
        ids: list[str] = []
        for path in map(escaped, paths if os.path.isdir(name) else {os.path.join(os.path.realpath(folder), last)}):
            for source in self._snapshot.manifest.sources:
                if source.imported or not source.folder:
                    continue
                if f"{source.folder}/".startswith(f"{path}/"):
                    found = self._in_folder(f"{source.name}/")
                elif path.startswith(f"{source.folder}/"):
                    inside = source.name + path.removeprefix(source.folder)
                    found = [inside] if self._is_known(inside) else self._in_folder(inside)
                else:
                    continue
                positions = ((each, self._catalog.position(each)) for each in found)
                ids += (each for each, at in positions if at is None or self._catalog.entry(at).source == source)
        return ids

    @cached_property
    def _failed_ids(self) -> set[str]:
        return {failure.id for failure in self._snapshot.failures()}

    @cached_property
    def _folders(self) -> dict[str, list[list[str]]]:
        """For each folder, the ids in it and in each folder below it."""
        directly_in, folders = defaultdict(list), defaultdict(list)
        for image_id in (*self._catalog.joined_ids().split("\0")[:-1], *self._failed_ids):
            directly_in[image_id.rpartition("/")[0]].append(image_id)
        for folder, ids in directly_in.items():
            parts = as_path(folder).split("/")
            for depth in range(2, len(parts) + 1):
                folders["/".join(parts[:depth])].append(ids)
        return folders
