"""Keeps a copy of a store."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from featshard.store.backends.opening import Location, open_storage
from featshard.store.backends.storage import tried_again
from featshard.store.errors import ConflictError
from featshard.store.layout.manifest import Shard
from featshard.store.snapshot import Snapshot, on_latest
from featshard.store.writer import StoreWriter, open_writer


@dataclass
class MirrorReport:
    images: int = 0
    shards_fetched: int = 0
    bytes_fetched: int = 0


def mirror(
    source: Location,
    target: Location,
    *,
    token: str | None = None,
    verify: bool = False,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> MirrorReport:
    """Fetch the files that `target` lacks. Its readers see the old state until the new one is whole, and an
    interrupted run keeps the shards that it has. With `verify`, those are checked too."""
    report, first = MirrorReport(), Snapshot(open_storage(source, token))

    def copy(origin: Snapshot) -> None:
        ours, theirs = writer.manifest, origin.manifest
        if ours.generation and not (ours.is_mirror and ours.id == theirs.id):
            raise ConflictError(
                f"{writer.location} is another store than {origin.location}, or has been written to since it was "
                "mirrored. Give a new folder."
            )
        here, listed = Snapshot(writer.storage, theirs), {} if verify else ours.files
        missing = {name: file for name, file in theirs.files.items() if here.problem_of(name, file == listed.get(name))}
        done, total = 0, sum(entry.size for entry in missing.values())
        # The index first: it is what a busy store replaces soonest.
        for name, entry in sorted(missing.items()):
            tried_again(partial(_fetch, writer, origin, name))
            report.shards_fetched += isinstance(entry, Shard)
            report.bytes_fetched += entry.size
            on_progress(done := done + entry.size, total)
        writer.become_mirror(theirs)

    with open_writer(target, create=True) as writer:
        on_latest(first, lambda origin: copy(origin.for_whole_files()))
        report.images = len(writer.snapshot().catalog)
    return report


def _fetch(writer: StoreWriter, origin: Snapshot, name: str) -> None:
    with (draft := writer.scratch / "download").open("wb") as file:
        file.writelines(origin.stream(name))
    writer.changes.put(name, draft)
