"""Keeps a local copy of a served store."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from featshard.store.backends.client import Client
from featshard.store.backends.service import RemoteSnapshot
from featshard.store.errors import ConflictError
from featshard.store.files import replace_durably
from featshard.store.layout.logs import restore_copies
from featshard.store.layout.manifest import Part, Shard
from featshard.store.layout.shard_reading import file_checksum
from featshard.store.snapshot import on_latest
from featshard.store.writer import StoreWriter, open_writer


@dataclass
class MirrorReport:
    images: int = 0
    shards_fetched: int = 0
    bytes_fetched: int = 0


def mirror(
    url: str,
    root: Path,
    *,
    token: str | None = None,
    verify: bool = False,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> MirrorReport:
    """Fetch the files that `root` lacks. Its readers see the old state until the new one is whole, and an
    interrupted run keeps the shards that it has. With `verify`, those are checked too."""
    report, remote = MirrorReport(), RemoteSnapshot(Client(url, token))

    def copy(remote: RemoteSnapshot) -> None:
        ours, theirs = writer.manifest, remote.manifest
        if ours.generation and not (ours.is_mirror and ours.id == theirs.id):
            raise ConflictError(
                f"{root} is another store than {remote.location}, or has been written to since it was mirrored. "
                "Give a new folder."
            )
        listed = {} if verify else ours.files
        missing = {
            name: entry for name, entry in theirs.files.items() if not _has(root / name, entry, listed.get(name))
        }
        done, total = 0, sum(entry.size for entry in missing.values())
        # The index first: it is what a busy store replaces soonest.
        for name, entry in sorted(missing.items()):
            _fetch(writer, remote, name, entry)
            report.shards_fetched += isinstance(entry, Shard)
            report.bytes_fetched += entry.size
            on_progress(done := done + entry.size, total)
        for part in theirs.parts():
            restore_copies(root, part, writer.scratch)
        writer.become_mirror(theirs)

    with open_writer(root, create=True) as writer:
        on_latest(remote, copy)
        report.images = len(writer.snapshot().catalog)
    return report


def _has(path: Path, entry: Part | Shard, listed: Part | Shard | None) -> bool:
    return (
        path.exists()
        and path.stat().st_size == entry.size
        and (entry == listed or file_checksum(path) == entry.checksum)
    )


def _fetch(writer: StoreWriter, remote: RemoteSnapshot, name: str, entry: Part | Shard) -> None:
    draft = writer.scratch / "download"
    with draft.open("wb") as file:
        remote.download(name, entry, file)
    replace_durably(draft, writer.root / name)
