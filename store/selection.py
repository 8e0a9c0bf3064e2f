"""Finds what a user means by names of images and of folders."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import product
from pathlib import Path

from featshard.store.errors import AmbiguousNameError, NotFoundError
from featshard.store.layout.catalog import content_digest
from featshard.store.layout.manifest import Source
from featshard.store.names import as_path, escaped, without_extension
from featshard.store.snapshot import Snapshot
from featshard.store.wording import examples, quoted


class Selection:
    """A name is an image's, as everywhere; or the folder that ids begin with; or the path of a file or folder that
    images came from. Inputs that only ever failed are found too, since the store lists their names.

    A job that is `to_erase` must take neither a stranger nor only a part of a folder. So it passes over a name that
    may be the id or the path of another image than it fits, and a folder of ids also takes the files that lie in it.
    `with_old_ids` also finds the old ids in a folder, wherever their images are now."""

    def __init__(
        self, snapshot: Snapshot, names: Iterable[str], *, to_erase: bool = False, with_old_ids: bool = False
    ) -> None:
        self._snapshot, self._catalog = snapshot, snapshot.catalog
        self._to_erase, self._with_old_ids = to_erase, with_old_ids
        tops = {each.name for each in snapshot.manifest.sources} | {x.partition("/")[0] for x in self._failed_ids}
        self._tops = tuple(as_path(f"{top}/") for top in tops if top)  # what ids begin with
        self._has_bare_ids = any(each.imported and not each.name for each in snapshot.manifest.sources)
        self.positions: set[int] = set()
        self.failed: set[str] = set()  # ids
        self.old_slots: set[int] = set()
        self.found_by_old_id: dict[str, str] = {}
        self.unknown = [name for name in names if not self._add(name)]

    def _add(self, name: str) -> bool:
        given, paths = escaped(name), _paths_of(name)
        if (ids := self._exactly(given)) == [given]:
            self._take(ids)
            return True
        if ids and not given.endswith("/"):
            self._refuse_if_an_image_too(given)
        if ids and self._to_erase:
            ids, paths = self._whole_folder(name, ids)
        if ids := ids or self._at(paths, name):
            self._take(ids)
        elif self._image(given) is not None and not (self._to_erase and self._may_mean_another(name)):
            self._take([self._present_id(given)])
            return True
        old_slots = self._old_slots_in(given, paths, ids) if self._with_old_ids else []
        self.old_slots.update(old_slots)
        return bool(ids or old_slots)

    def _old_slots_in(self, name: str, paths: Iterable[str], ids: Sequence[str]) -> list[int]:
        """`ids` are those that the name takes. If they begin with it, what has another --name is not in that folder."""
        sources = self._sources_of(ids) if self._in_folder(name) else None
        folders = [name] + [
            inside
            for source, inside in self._inside_sources(paths)
            if sources is None or source in sources or _has_its_folders_name(source)
        ]
        return [slot for each in folders for slots in self._old_folders.get(_key(each), ()) for slot in slots]

    def _take(self, ids: Sequence[str]) -> None:
        self.positions.update(at for each in ids if (at := self._catalog.position(each)) is not None)
        self.failed.update(self._failed_ids.intersection(ids))

    def _present_id(self, name: str) -> str:
        slot = self._catalog.slot_named(name)
        present = self._catalog.id(self._catalog.slots.positions[slot])
        if not self._catalog.slots.is_current(slot):
            self.found_by_old_id[self._catalog.id_in(slot)] = present
        return present

    def _whole_folder(self, name: str, ids: list[str]) -> tuple[list[str], set[str]]:
        """These ids, which begin with `name`, and those that files in that folder got by another way; and its paths.
        What was stored from a path under another --name may be an earlier card's, or another machine's."""
        known, sources, folder = set(ids), self._sources_of(ids), _key(name)

        def is_stranger(image_id: str) -> bool:
            return any(not _has_its_folders_name(each) for each in self._sources_of([image_id]) - sources)

        paths = _paths_of(os.path.join(".", os.path.expanduser(name)))
        here = self._at(paths, name)
        if (others := [each for each in here if each not in known]) and (
            known.isdisjoint(here) or any(map(is_stranger, others))
        ):
            if "/" in name:
                raise AmbiguousNameError(
                    f"{quoted(name)} fits two folders: that of ids such as {quoted(ids[0])}, and the path "
                    f"{min(paths)}, from which {quoted(others[0])} came. For the path, give it in full. For the ids, "
                    "run the command in another folder."
                )
            others, paths = [], set()
        parts = escaped(name).strip("/").split("/")[1:]
        for source in filter(_has_its_folders_name, sources):
            if f"{folder}/".startswith(as_path(f"{source.name}/")):
                paths.add(path := os.path.join(source.folder, *parts))
                others += (each for each in self._at([path], name) if each not in known and not is_stranger(each))
        return [*ids, *others], paths

    def _sources_of(self, ids: Iterable[str]) -> set[Source]:
        positions = [at for each in ids if (at := self._catalog.position(each)) is not None]
        return {self._snapshot.manifest.sources[each] for each in set(self._catalog.rows["source"][positions].tolist())}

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
        folder = _key(name) + "/"
        if not (self._has_bare_ids or any(folder.startswith(top) or top.startswith(folder) for top in self._tops)):
            return []
        return [image for ids in self._folders.get(folder[:-1], ()) for image in ids]

    def _inside_sources(self, paths: Iterable[str]) -> Iterator[tuple[Source, str]]:
        """Each source that lies in or around one of the paths, with the id that the path has there."""
        for path, source in product(paths, self._snapshot.manifest.sources):
            if source.imported or not source.folder:
                continue
            if f"{source.folder}/".startswith(f"{path}/"):
                yield source, f"{source.name}/"
            elif path.startswith(f"{source.folder}/"):
                yield source, source.name + path.removeprefix(source.folder)

    def _at(self, paths: Iterable[str], name: str) -> list[str]:
        ids: list[str] = []
        files: dict[bytes, str] = {}
        for source, inside in self._inside_sources(paths):
            if not (found := self._exactly(inside)) and self._catalog.slots_with(inside):  # it has moved from there
                ids.append(self._present_id(inside))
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
        return _by_folder((each, each) for each in (*self._catalog.joined_ids().split("\0")[:-1], *self._failed_ids))

    @cached_property
    def _old_folders(self) -> dict[str, list[list[int]]]:
        return _by_folder(self._catalog.old_slots())


def _by_folder[T](items: Iterable[tuple[str, T]]) -> dict[str, list[list[T]]]:
    """For each folder, what goes with the ids in it and in each folder below it."""
    directly_in, folders = defaultdict(list), defaultdict(list)
    for image_id, item in items:
        directly_in[image_id.rpartition("/")[0]].append(item)
    for folder, theirs in directly_in.items():
        parts = as_path(folder).split("/")
        for depth in range(2, len(parts) + 1):
            folders["/".join(parts[:depth])].append(theirs)
    return folders


def _key(folder: str) -> str:
    return as_path(folder).rstrip("/")


def _paths_of(name: str) -> set[str]:
    """A bare name is no path: which folder it means must not depend on the current one."""
    if "/" not in name or "\0" in name:
        return set()
    folder, last = os.path.split(os.path.abspath(os.path.expanduser(name)))
    paths = {os.path.join(each, last) for each in (folder, os.path.realpath(folder))}  # a link may lead out
    paths |= {os.path.realpath(each) for each in paths if os.path.isdir(each)}
    return set(map(escaped, paths))


def _has_its_folders_name(source: Source) -> bool:
    return not source.imported and source.name == os.path.basename(source.folder)
