"""A store in a folder.

Shards are read by position instead of through LMDB's memory map, which kills the process when a file is cut short
or a page is damaged. They are opened for each read, which costs little, so that their number has no limit.
"""

import errno
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from featshard.store.backends.storage import Changes, Read, Storage
from featshard.store.errors import MISSING, FeatshardError
from featshard.store.files import replace_durably, sync
from featshard.store.layout.manifest import INDEX, MANIFEST, SHARDS, SPARE, copies, is_store
from featshard.store.locks import exclusively
from featshard.store.presence import is_file

LOCK = "writer.lock"
SCRATCH = "scratch"
_MOST_AT_ONCE = 0x7FFF0000  # Linux ends a read near 2 GiB, which only a huge index file reaches


class Folder(Storage):
    def __init__(self, root: Path) -> None:
        self._root, self.location = root, str(root)

    def read(self, name: str) -> bytes:
        try:
            return self.path(name).read_bytes()
        except OSError as error:
            raise self._explained(name, error) from None

    def read_spans(self, reads: Iterable[Read]) -> None:
        for name, _, spans in reads:
            try:
                descriptor = os.open(f"{self.location}/{name}", os.O_RDONLY)
                try:
                    for offset, _, take in spans:
                        if not take(partial(_read_at, descriptor, offset)):
                            raise self.damaged(name)
                finally:
                    os.close(descriptor)
            except OSError as error:
                raise self._explained(name, error) from None

    def size(self, name: str) -> int:
        try:
            return self.path(name).stat().st_size
        except OSError as error:
            raise self._explained(name, error) from None

    @contextmanager
    def changing(self, patience: float) -> Iterator[Changes]:
        if not is_store(self._root):
            _make_folder(self._root)
        with exclusively(self.path(LOCK), f"Another job is writing to {self.location}.", patience):
            was_killed = any(self.path(SCRATCH).glob("*"))
            shutil.rmtree(self.path(SCRATCH), ignore_errors=True)
            try:
                yield _FolderChanges(self._root, was_killed)
            finally:
                shutil.rmtree(self.path(SCRATCH), ignore_errors=True)

    def stamp(self) -> object:
        for name in copies(MANIFEST):
            with suppress(FileNotFoundError):
                status = os.stat(f"{self.location}/{name}")  # for every read, so without a Path
                return status.st_ino, status.st_ctime_ns, status.st_size
        return None

    def path(self, name: str) -> Path:
        return self._root / name

    def _explained(self, name: str, error: OSError) -> Exception:
        """Other errors than these, such as a lack of permission, are no damage."""
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            return self.damaged(name, MISSING)
        return self.damaged(name, "cannot be read from the disk") if error.errno == errno.EIO else error


class _FolderChanges(Changes):
    def __init__(self, root: Path, was_killed: bool) -> None:
        # Its own name, so that a worker left over from a killed job cannot write into it.
        super().__init__(root / SCRATCH / secrets.token_hex(6), last_writer_was_killed=was_killed)
        self.scratch.mkdir(parents=True)
        self._root = root

    def put(self, name: str, draft: Path) -> None:
        replace_durably(draft, self._root / name)

    def commit(self, manifest: bytes) -> None:
        """The spare first, so that it never lacks anything that a reader has seen."""
        drafts = {name: self.scratch / name.replace("/", ".") for name in reversed(copies(MANIFEST))}
        for draft in drafts.values():  # a full disk stops it here, with both copies as they were
            draft.write_bytes(manifest)
        for name, draft in drafts.items():
            self.put(name, draft)

    def delete(self, name: str) -> None:
        (self._root / name).unlink(missing_ok=True)
        with suppress(OSError):  # its folder goes with the last file
            (self._root / name).parent.rmdir()

    def names(self) -> Iterable[str]:
        patterns = (f"{SHARDS}/*/*.lmdb", *copies(f"{INDEX}/*"))
        return [path.relative_to(self._root).as_posix() for each in patterns for path in self._root.glob(each)]

    def append(self, name: str, data: bytes) -> bool:
        with (self._root / name).open("ab") as file:
            file.write(data)
        sync(self._root / name)
        return True


def _make_folder(root: Path) -> None:
    if is_file(root):
        raise FeatshardError(f"{root} is a file. A store is a folder.")
    root.mkdir(parents=True, exist_ok=True)
    names = {name for name in os.listdir(root) if not name.startswith(".")} - {"lost+found"}
    leftovers = {LOCK, SCRATCH, SPARE} if LOCK in names else set()
    if MANIFEST not in names and names - leftovers:
        raise FeatshardError(f"{root} holds other files and no {MANIFEST}. Give a new or empty folder as the store.")


def _read_at(descriptor: int, offset: int, buffers: list[Any]) -> int:
    done = os.preadv(descriptor, buffers, offset)
    return done if done < _MOST_AT_ONCE else done + _read_at(descriptor, offset + done, [buffers[0][done:]])
