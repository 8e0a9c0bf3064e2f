"""Finds what a user means by names of images and of folders."""

import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from itertools import product
from pathlib import Path

from featshard.store.errors import AmbiguousNameError, NotFoundError
from featshard.store.layout.catalog import content_digest
from featshard.store.names import as_path, escaped, without_extension
from featshard.store.snapshot import Snapshot
from featshard.store.wording import examples, quoted


class Selection:
    """A name is an image's, as everywhere; or the folder that ids begin with; or the path of a file or folder that
    images came from. Inputs that only ever failed are found too, since the store lists their names.

    For a job that destroys, `wary` passes over a name that may be the id or the path of another image than it fits."""

    def __init__(self, snapshot: Snapshot, names: Iterable[str], *, wary: bool = False) -> None:
        self._snapshot, self._catalog = snapshot, snapshot.catalog
        tops = {each.name for each in snapshot.manifest.sources} | {x.partition("/")[0] for x in self._failed_ids}
        self._tops = tuple(as_path(f"{top}/") for top in tops if top)  # what ids begin with
        self._has_bare_ids = any(each.imported and not each.name for each in snapshot.manifest.sources)
        self.positions: set[int] = set()
        self.failed: set[str] = set()  # ids
        self.unknown = [name for name in names if not self._add(name, wary)]

    def _add(self, name: str, wary: bool) -> bool:
        given = escaped(name)
        ids = self._exactly(given)
        if ids and ids != [given] and not given.endswith("/"):
            self._refuse_if_an_image_too(given)
        if ids := ids or self._at_path(name):
            self.positions.update(at for each in ids if (at := self._catalog.position(each)) is not None)
            self.failed.update(self._failed_ids.intersection(ids))
        elif (position := self._image(given)) is not None and not (wary and self._may_mean_another(name)):
            self.positions.add(position)
        else:
            return False
        return True

    def _exactly(self, name: str) -> list[str]:
        """The image with this id, or all in this folder. A folder that could not be read is itself a failure."""
        if self._catalog.position(name) is not None:
            return [name]
        return [*self._failed_ids.intersection((name, name.removesuffix("/"))), *self._in_folder(name)]

    def _image(self, name: str) -> int | None:
        try:
            position = None if name.endswith("/") else self._catalog.resolve(name)
        except AmbiguousNameError:
            raise
        except NotFoundError:
            return None
        return position

    def _may_mean_another(self, name: str) -> bool:
        """Once `photos/a.jpg` has gone, its id fits `theirs/photos/a.jpg`, and the other way round."""
        slot, path = self._catalog.slot_named(escaped(name)), as_path(name)
        parts, parts_of_id = path.count("/"), as_path(self._catalog.id_in(slot)).count("/")
        if parts <= parts_of_id or parts_of_id == 1:  # an imported id may say nothing of folders
            return parts < parts_of_id and path.startswith(self._tops)
        content = self._catalog.entry(self._catalog.slots.positions[slot]).content
        return not (os.path.isfile(name) and content_digest(Path(name).read_bytes()) == content)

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
        folder = as_path(name).rstrip("/") + "/"
        if not (self._has_bare_ids or any(folder.startswith(top) or top.startswith(folder) for top in self._tops)):
            return []
        return [image for ids in self._folders.get(folder[:-1], ()) for image in ids]

    def _at_path(self, name: str) -> list[str]:
        """A bare name is no path: what it means must not depend on the current folder."""
        if "/" not in name or "\0" in name:
            return []
        folder, last = os.path.split(os.path.abspath(os.path.expanduser(name)))
        paths = {os.path.join(each, last) for each in (folder, os.path.realpath(folder))}  # a link may lead out
        paths |= {os.path.realpath(each) for each in paths if os.path.isdir(each)}
        ids: list[str] = []
        files: dict[bytes, str] = {}
        for path, source in product(map(escaped, paths), self._snapshot.manifest.sources):
            if source.imported or not source.folder:
                continue
            if f"{source.folder}/".startswith(f"{path}/"):
                inside = f"{source.name}/"
            elif path.startswith(f"{source.folder}/"):
                inside = source.name + path.removeprefix(source.folder)
            else:
                continue
            if not (found := self._exactly(inside)) and self._catalog.slots_with(inside):  # it has moved from there
                ids.append(self._catalog.id(self._catalog.resolve(inside)))
            for each in found:
                if (at := self._catalog.position(each)) is None:
                    ids.append(each)
                elif (entry := self._catalog.entry(at)).source == source:
                    ids.append(each)
                    files |= {entry.content: each} if each == inside else {}
        if len(files) > 1:  # a memory card's path, say
            raise AmbiguousNameError(
                f"{quoted(name)} has held {len(files)} different images: {examples(list(files.values()))}. "
                "Give the full id."
            )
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
