"""Finds the files under the user's sources, and the ids that they would get."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from featshard.store.backends.folder import LOCK
from featshard.store.errors import FeatshardError
from featshard.store.layout.manifest import SHARDS, Source
from featshard.store.presence import exists, is_folder
from featshard.store.stamps import file_stamp

# Thumbnails that archivers and file servers leave among photographs.
SYSTEM_FOLDERS = frozenset({"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"})


class FoundFile(NamedTuple):
    path: str
    source: Source
    stamp: int
    other_folders: tuple[str, ...] = ()  # the same folder, through or past symbolic links
    named: bool = False  # given as a source itself, so it is never passed over
    error: str | None = None  # why it will fail, if that is known without reading it
    has_chosen_name: bool = False  # its source's name comes from --name

    @property
    def id(self) -> str:
        return id_under(self.source, printable(self.path))


def printable(path: str) -> str:
    """Bytes that are not UTF-8 become escapes, so that ids can be printed and put in JSON."""
    return path if path.isascii() else os.fsencode(path).decode(errors="backslashreplace")


def id_under(source: Source, path: str) -> str:
    return f"{source.name}/{path.removeprefix(source.folder).lstrip('/')}"


def source_of(folder: Path, name: str | None) -> Source:
    own_name = os.path.basename(os.path.abspath(folder)) or "root"
    return Source(name or printable(own_name), printable(os.path.realpath(folder)))


def check_name(name: str | None) -> None:
    if name is not None and (not name.strip("/") or name != name.strip("/") or not name.isprintable()):
        raise FeatshardError(f"--name {name!r} cannot begin an id. Give a folder-like name, such as 2026/photos.")


def check_sources(sources: Sequence[Path], name: str | None) -> None:
    if not sources:
        raise FeatshardError("Give at least one folder or image.")
    check_name(name)
    for source in sources:
        if not exists(source):
            raise FeatshardError(f"{printable(str(source))} does not exist.")


class _Folder(NamedTuple):
    path: str
    as_given: str
    source: Source


def scan(sources: Sequence[Path], name: str | None) -> Iterator[FoundFile]:
    """Every file once, in a fixed order, without reading any."""
    seen: set[str] = set()
    for file in _files(sources, name):
        if file.path not in seen:
            seen.add(file.path)
            yield file._replace(has_chosen_name=True) if name else file


def _files(sources: Sequence[Path], name: str | None) -> Iterator[FoundFile]:
    """Each folder is read once. Links to folders come last, so that the way with the fewest of them gives the ids."""
    visited: set[str] = set()
    links: deque[_Folder] = deque()
    for given in sources:
        folder = given if is_folder(given) else given.parent
        real_folder, source = os.path.realpath(folder), source_of(folder, name)
        if is_folder(given):
            yield from _walk(_Folder(real_folder, os.path.abspath(folder), source), visited, links)
        else:
            path = os.path.join(real_folder, given.name)
            yield FoundFile(path, source, file_stamp(path), (os.path.abspath(folder),), named=True)
    while links:
        yield from _walk(links.popleft(), visited, links)


def _walk(start: _Folder, visited: set[str], links: deque[_Folder]) -> Iterator[FoundFile]:
    folder, as_given, source = start
    if (real_folder := os.path.realpath(folder)) in visited:
        return
    visited.add(real_folder)
    try:
        with os.scandir(folder) as listing:
            entries = {entry.name: entry for entry in listing if not entry.name.startswith(".")}
    except OSError as error:
        yield FoundFile(folder, source, 0, named=True, error=f"the folder cannot be read: {error.strerror}")
        return
    if SHARDS in entries and LOCK in entries:  # a store
        return
    other_folders = tuple(each for each in (real_folder, as_given) if each != folder)
    for name, entry in sorted(entries.items()):
        is_link = entry.is_symlink()
        if os.path.isdir(entry) if is_link else entry.is_dir():
            if name in SYSTEM_FOLDERS:
                continue
            inner = _Folder(entry.path, os.path.join(as_given, name), source)
            if is_link:
                links.append(inner)
            else:
                yield from _walk(inner, visited, links)
        elif is_link or entry.is_file():
            yield FoundFile(entry.path, source, file_stamp(os.path.join(real_folder, name)), other_folders)
