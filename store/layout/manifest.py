"""The manifest: the one file that changes. A file is part of the store once the manifest lists it."""

import os
import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated

import msgspec
from xxhash import xxh3_64_hexdigest

from featshard.store.errors import DamagedStoreError, FeatshardError, NotFoundError
from featshard.store.layout.versions import Version
from featshard.store.presence import exists

FORMAT = 2
FORMATS_READ = (1, 2)  # the first is the second without moves and removals
MANIFEST = "manifest.json"
SHARDS = "shards"
INDEX = "index"
SPARE = "spare"  # holds a second copy of the manifest and the index, which cannot be computed again
_ESCAPE = re.compile(rb"\\x([89a-f][0-9a-f])")
_HEAD = b'{"checksum":"%b",'
_HEAD_SIZE = len(_HEAD % bytes(16))

# A manifest may come from another machine, and these become the names of files.
FileName = Annotated[str, msgspec.Meta(pattern=r"^\w[\w.-]*\Z")]


class Part(msgspec.Struct, frozen=True):
    """The committed beginning of an append-only file."""

    name: FileName
    size: int
    checksum: str

    @property
    def file(self) -> str:
        return f"{INDEX}/{self.name}"


Log = tuple[Part, ...]


class Shard(msgspec.Struct, frozen=True, omit_defaults=True):
    records: int
    size: int
    checksum: str
    device: str
    precision: str
    holds_removed: bool = False  # beside its `records`, until a removal has written it again


def least_exact(precisions: Iterable[str]) -> str:
    """The precision of a record that is made from others."""
    return min(set(precisions) - {"float32"}, default="float32")


class Series(msgspec.Struct, frozen=True):
    """The shards of one version, by number, and the log of where each record lies in them."""

    version: Version
    shards: dict[int, Shard] = {}
    locations: Log = ()
    attachments: dict[str, Part] = {}  # whole files that belong to the version, such as a trained detector


class Source(msgspec.Struct, frozen=True):
    """A folder that images came from, or another tool's file of features. Their ids begin with `name`."""

    name: str
    folder: str
    imported: bool = False

    def path_of(self, image_id: str) -> Path | None:
        if self.imported:
            return None
        path = Path(self.folder, image_id.removeprefix(f"{self.name}/"))
        if "\\x" not in str(path) or os.path.lexists(path):
            return path
        # Bytes of a name that are not UTF-8 are stored as escapes, such as \xe9.
        unescaped = _ESCAPE.sub(lambda escape: bytes([int(escape[1], 16)]), str(path).encode())
        real = Path(os.fsdecode(unescaped))
        return real if os.path.lexists(real) or (real.parent != path.parent and os.path.isdir(real.parent)) else path


NO_SOURCE = Source("", "")  # takes the place of one whose images were all removed


class Manifest(msgspec.Struct, frozen=True, dict=True):
    format: int = FORMAT
    id: str = ""  # random; a mirror has its origin's
    is_mirror: bool = False
    generation: int = 0
    next_shard: int = 1
    current: dict[str, str] = {}  # group -> version id
    sources: tuple[Source, ...] = ()
    ids: Log = ()
    images: Log = ()
    failures: Log = ()
    series: dict[FileName, Series] = {}  # by version id
    removals: int = 0  # how many there have been, which tells readers and caches to look for what has gone
    is_erasing: bool = False  # the last removal has yet to erase its images from some files

    @property
    def state(self) -> tuple[str, int]:
        """Changes with every change of the store."""
        return self.id, self.generation

    def version_id(self, group: str) -> str:
        """The current version of a group. A version's own id stands for itself."""
        version_id = self.current.get(group, group)
        if version_id not in self.series:
            raise NotFoundError(f"The store has no {group!r}. Its groups: {', '.join(self.current) or 'none'}.")
        return version_id

    def parts(self) -> list[Part]:
        of_series = (part for each in self.series.values() for part in (*each.locations, *each.attachments.values()))
        return [*self.ids, *self.images, *self.failures, *of_series]

    def shards(self) -> list[Shard]:
        return [shard for series in self.series.values() for shard in series.shards.values()]

    @cached_property
    def files(self) -> Mapping[str, Part | Shard]:
        """Every listed file, by its path in the store, without the spare copies."""
        files: dict[str, Part | Shard] = {part.file: part for part in self.parts()}
        for version_id, series in self.series.items():
            files.update((shard_file(version_id, number), shard) for number, shard in series.shards.items())
        return files


class _FormatOnly(msgspec.Struct):
    format: int


def shard_file(version_id: str, number: int) -> str:
    return f"{SHARDS}/{version_id}/{number:08d}.lmdb"


def copies(name: str) -> tuple[str, str]:
    return name, f"{SPARE}/{name}"


def is_store(root: Path) -> bool:
    return any(exists(root / name) for name in copies(MANIFEST))


def encode_manifest(manifest: Manifest) -> bytes:
    """JSON whose first member is the checksum of all that follows it."""
    rest = msgspec.json.encode(manifest)[1:]
    return _HEAD % xxh3_64_hexdigest(rest).encode() + rest


def decode_manifest(text: bytes, store: str) -> Manifest:
    try:
        if text[:_HEAD_SIZE] != _HEAD % xxh3_64_hexdigest(text[_HEAD_SIZE:]).encode():
            raise DamagedStoreError(f"The manifest of {store} is damaged.")
        if (found := msgspec.json.decode(text, type=_FormatOnly).format) not in FORMATS_READ:
            raise FeatshardError(f"{store} has format {found}, and this featshard reads up to {FORMAT}. Upgrade it.")
        return msgspec.json.decode(text, type=Manifest)
    except msgspec.DecodeError as error:
        raise DamagedStoreError(f"The manifest of {store} is damaged.", f"is not valid: {error}") from None
