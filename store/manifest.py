"""The manifest: the one file that changes. A file is part of the store once the manifest lists it."""

from pathlib import Path

import msgspec

from featshard.store.errors import DamagedStoreError, FeatshardError, NotFoundError
from featshard.store.files import sync
from featshard.store.versions import Version

FORMAT = 1
MANIFEST = "manifest.json"
SHARDS = "shards"
INDEX = "index"


class Part(msgspec.Struct, frozen=True):
    """The committed beginning of an append-only file."""

    name: str
    size: int
    checksum: str


Log = tuple[Part, ...]


class Shard(msgspec.Struct, frozen=True):
    records: int
    size: int
    checksum: str
    device: str
    precision: str


class Series(msgspec.Struct, frozen=True):
    """The shards of one version, by number, and the log of where each record lies in them."""

    version: Version
    shards: dict[int, Shard] = {}
    locations: Log = ()
    attachments: dict[str, Part] = {}  # whole files that belong to the version, such as a trained detector


class Source(msgspec.Struct, frozen=True):
    """A folder that images came from. Their ids begin with `name`."""

    name: str
    folder: str

    def path_of(self, image_id: str) -> Path:
        return Path(self.folder, image_id.removeprefix(f"{self.name}/"))


class Manifest(msgspec.Struct, frozen=True):
    format: int = FORMAT
    generation: int = 0
    next_shard: int = 1
    current: dict[str, str] = {}  # group -> version id
    sources: tuple[Source, ...] = ()
    ids: Log = ()
    images: Log = ()
    failures: Log = ()
    series: dict[str, Series] = {}  # by version id

    def version_id(self, group: str) -> str:
        """The current version of a group. A version's own id stands for itself."""
        version_id = self.current.get(group, group)
        if version_id not in self.series:
            raise NotFoundError(f"The store has no {group!r}. Its groups: {', '.join(self.current) or 'none'}.")
        return version_id

    def logs(self) -> list[Log]:
        of_series = [
            log for series in self.series.values() for log in (series.locations, tuple(series.attachments.values()))
        ]
        return [self.ids, self.images, self.failures, *of_series]

    def files(self) -> set[str]:
        """Every listed file, relative to the store."""
        shards = {shard_file(id_, number) for id_, series in self.series.items() for number in series.shards}
        return shards | {f"{INDEX}/{part.name}" for log in self.logs() for part in log}


class _FormatOnly(msgspec.Struct):
    format: int


def shard_file(version_id: str, number: int) -> str:
    return f"{SHARDS}/{version_id}/{number:08d}.lmdb"


def read_manifest(root: Path) -> Manifest:
    path = root / MANIFEST
    try:
        text = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        cause = f"it has no {MANIFEST}" if root.exists() else "it does not exist"
        raise FeatshardError(f"{root} is not a feature store: {cause}.") from None
    try:
        found = msgspec.json.decode(text, type=_FormatOnly).format
        if found != FORMAT:
            raise FeatshardError(f"{root} has format {found}, and this featshard reads {FORMAT}. Upgrade it.")
        return msgspec.json.decode(text, type=Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DamagedStoreError(f"{path} is damaged, or is not a feature store's manifest: {error}.") from None


def write_manifest(root: Path, manifest: Manifest, scratch: Path) -> None:
    """Replace the manifest atomically and durably."""
    draft = scratch / MANIFEST
    draft.write_bytes(msgspec.json.encode(manifest))
    sync(draft)
    draft.replace(root / MANIFEST)
    sync(root)
