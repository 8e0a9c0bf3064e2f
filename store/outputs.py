"""The rule for every output of every command: it replaces nothing but our own unchanged output, unless told to.

An output is ours if it has the digest that was noted for its path when we wrote it. The notes are in the user's cache
folder. Without its note, a file counts as the user's.
"""

import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from xxhash import xxh3_128, xxh3_128_hexdigest

from featshard.store.backends.opening import local_path
from featshard.store.errors import ConflictError, FeatshardError
from featshard.store.files import sync, write_atomically
from featshard.store.layout.catalog import content_digest
from featshard.store.locks import exclusively
from featshard.store.presence import exists, is_file, is_folder
from featshard.store.reader import FeatureStore
from featshard.store.wording import examples


class Output:
    """A file or folder that a job will write. Make it before the work starts: that checks it, as does writing.

        sheet = Output(path, overwrite=overwrite, photographs_of=store)
        ...
        with sheet.draft() as draft:
            figure.savefig(draft)

    For a picture, `photographs_of` is the store that the job reads. A folder is replaced whole, so `folder_of` lists
    the names that it may hold. Files that go into a folder of the user's are each an output of their own.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        overwrite: bool = False,
        photographs_of: FeatureStore | None = None,
        folder_of: Collection[str] = (),
    ) -> None:
        self.path = local_path(path).absolute()
        self._target = Path(os.path.realpath(self.path))  # a link stays a link
        self._overwrite, self._store, self._folder_of = overwrite, photographs_of, folder_of
        self._check()

    def write(self, content: bytes | Iterable[bytes]) -> None:
        with self.draft() as draft, draft.open("wb") as file:
            file.writelines([content] if isinstance(content, bytes) else content)

    @contextmanager
    def draft(self) -> Iterator[Path]:
        """A path with the output's name. What the block writes there becomes the output, unless the block fails."""
        work = self._target.with_name(f".featshard-{_key(self._target.name)[:16]}.draft")
        work.mkdir(parents=True, exist_ok=True)
        with exclusively(work / "lock", f"Another job is writing {self.path}."):
            try:
                for leftover in ("new", "old"):  # of a job that was killed
                    shutil.rmtree(work / leftover, ignore_errors=True)
                draft = work / "new" / self.path.name
                (draft if self._folder_of else draft.parent).mkdir(parents=True)
                yield draft
                self._put_in_place(draft, work / "old")
            finally:
                shutil.rmtree(work, ignore_errors=True)

    def withdraw_earlier(self, draft: Path) -> None:
        """Takes away what `draft` will replace, for an output that must not be left beside newer files."""
        self._check()
        if exists(self._target):
            shutil.copymode(self._target, draft)
            self._target.replace(draft.parents[1] / "withdrawn")  # it goes with the draft's folder

    def _put_in_place(self, draft: Path, old: Path) -> None:
        for path in _tree(draft):
            sync(path)
        new, present = _digest(draft), self._check()
        with suppress(OSError):  # without a note, the next job asks for --overwrite
            _notes().mkdir(parents=True, exist_ok=True, mode=0o700)
            # First, and with both digests, so that a job that is killed here can be run again.
            write_atomically(_note(self._target), f"{new} {present or ''}".encode())
        if exists(self._target):
            shutil.copymode(self._target, draft)
            if self._folder_of:
                self._target.replace(old)
        draft.replace(self._target)
        sync(self._target.parent)

    def _check(self) -> str | None:
        """Raise unless the path may be written. If our own output is there, its digest."""
        target = self._target
        folder = next(each for each in (*target.parents, target) if exists(each))
        if not (is_folder(folder) and os.access(folder, os.W_OK)):
            raise FeatshardError(f"{self.path} cannot be written: {folder} is not a folder that you may write to.")
        if not exists(self.path):
            return None
        if not (is_folder(target) if self._folder_of else is_file(target)):
            kind = "folder" if self._folder_of else "plain file"
            raise FeatshardError(f"{self.path} exists, and is not a {kind}. Give another name.")
        names = os.listdir(target) if self._folder_of else []
        if others := sorted(set(names) - set(self._folder_of)):
            raise ConflictError(f"{self.path} holds other files: {examples(others)}. Give a new or empty folder.")
        if self._overwrite or not (names if self._folder_of else target.stat().st_size):
            return None
        if not (noted := _noted_digests(target)):
            cause = "exists, and is not known as an output of featshard"
        elif (digest := _digest(target)) not in noted:
            cause = "has changed since featshard wrote it"
        elif self._is_photograph():
            cause = "is one of the store's photographs"
        else:
            return digest
        raise ConflictError(f"{self.path} {cause}. Give another name, or replace it with --overwrite.")

    def _is_photograph(self) -> bool:
        if self._store is None:
            return False
        return self._store.snapshot.catalog.position_of_content(content_digest(self._target.read_bytes())) is not None


def disown(photographs: Iterable[Path]) -> None:
    """A picture of ours that a store is made from is the user's from then on."""
    with suppress(OSError):
        noted = set(os.listdir(_notes()))
        for path in photographs:
            if (key := _key(os.path.realpath(path))) in noted:
                (_notes() / key).unlink(missing_ok=True)


def _notes() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "featshard", "outputs")


def _note(target: Path) -> Path:
    return _notes() / _key(target)


def _key(path: str | Path) -> str:
    return xxh3_128_hexdigest(os.fsencode(path))


def _noted_digests(target: Path) -> list[str]:
    try:
        return _note(target).read_text(errors="replace").split()
    except OSError:
        return []


def _tree(root: Path) -> list[Path]:
    return [*sorted(root.rglob("*")), root]


def _digest(root: Path) -> str:
    """Of a file, or of a folder's names and files."""
    digest = xxh3_128()
    for path in _tree(root):
        digest.update(b"%b\0" % os.fsencode(path.relative_to(root)))
        if is_file(path):
            with path.open("rb") as file:
                while piece := file.read(1 << 20):
                    digest.update(piece)
    return digest.hexdigest()
