"""The one process that may change a store. Every change ends in one atomic replacement of the manifest."""

import os
import secrets
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from featshard.store.errors import ConflictError, FeatshardError
from featshard.store.files import replace_durably
from featshard.store.layout.catalog import IMAGE, Catalog, ImageEntry, encode_ids, image_row
from featshard.store.layout.logs import LogWriter
from featshard.store.layout.manifest import (
    MANIFEST,
    SPARE,
    Manifest,
    Series,
    copies,
    inspect_manifests,
    is_store,
    read_manifest,
    shard_file,
    write_manifest,
)
from featshard.store.layout.shards import SealedShard
from featshard.store.layout.versions import Version, describe_differences
from featshard.store.locks import exclusively
from featshard.store.snapshot import Failure, Snapshot

LOCK = "writer.lock"
SCRATCH = "scratch"
LOCK_PATIENCE = 3.0  # seconds: the service holds the lock for a moment to store an upload


@contextmanager
def open_writer(root: Path, *, create: bool = False, patience: float = LOCK_PATIENCE) -> Iterator["StoreWriter"]:
    """Lock the store for writing."""
    root = root.absolute()
    if create and not is_store(root):
        _make_folder(root)
    else:
        read_manifest(root)
    with exclusively(root / LOCK, f"Another job is writing to {root}.", patience):
        was_killed = any((root / SCRATCH).glob("*"))
        shutil.rmtree(root / SCRATCH, ignore_errors=True)
        # Its own name, so that a worker left over from a killed job cannot write into it.
        scratch = root / SCRATCH / secrets.token_hex(6)
        scratch.mkdir(parents=True)
        try:
            newest, problems = inspect_manifests(root)
            manifest = newest or (read_manifest(root) if is_store(root) else Manifest(id=secrets.token_hex(8)))
            if problems or len({path.read_bytes() for path in copies(root, MANIFEST)}) > 1:
                write_manifest(root, manifest, scratch)
            yield StoreWriter(root, scratch, manifest, last_writer_was_killed=was_killed)
        finally:
            shutil.rmtree(root / SCRATCH, ignore_errors=True)


def _make_folder(root: Path) -> None:
    if root.is_file():
        raise FeatshardError(f"{root} is a file. A store is a folder.")
    root.mkdir(parents=True, exist_ok=True)
    names = {name for name in os.listdir(root) if not name.startswith(".")} - {"lost+found"}
    leftovers = {LOCK, SCRATCH, SPARE} if LOCK in names else set()
    if MANIFEST not in names and names - leftovers:
        raise FeatshardError(f"{root} holds other files and no {MANIFEST}. Give a new or empty folder as the store.")


class StoreWriter:
    def __init__(self, root: Path, scratch: Path, manifest: Manifest, *, last_writer_was_killed: bool) -> None:
        self.root = root
        self.scratch = scratch
        self.last_writer_was_killed = last_writer_was_killed
        self.manifest = manifest
        self.at_opening = Snapshot(root, self.manifest)
        self._added: dict[str, int] = {}
        self._declared: dict[str, tuple[Version, Mapping[str, bytes]]] = {}
        self._logs = LogWriter(root)

    @cached_property
    def _catalog(self) -> Catalog:
        """As it was before this writer added any image."""
        is_unchanged = (self.manifest.ids, self.manifest.images) == (
            self.at_opening.manifest.ids,
            self.at_opening.manifest.images,
        )
        return (self.at_opening if is_unchanged else self.snapshot()).catalog

    def snapshot(self) -> Snapshot:
        return Snapshot(self.root, self.manifest)

    def declare(
        self, version: Version, *, beside_others: bool = False, attachments: Mapping[str, bytes] | None = None
    ) -> None:
        """Announce a version that shards will be published for. It is stored with the first of them.
        A second recipe for a group is refused, unless it is meant to stand `beside_others`."""
        current = self.manifest.current.get(version.group)
        if current and version.id not in self.manifest.series and not beside_others:
            raise _other_recipe(self.root, self.manifest.series[current].version, version)
        self._declared[version.id] = version, attachments or {}

    def publish(
        self,
        shards: Sequence[SealedShard] = (),
        images: Sequence[ImageEntry] = (),
        failures: Sequence[Failure] = (),
        *,
        retire: Mapping[str, Collection[int]] | None = None,
    ) -> None:
        """Add shards, images and failures, and remove the shards to `retire` by version, all at once."""
        if not (shards or images or failures or retire):
            return
        manifest = self._with_shards(self.manifest, shards)
        manifest, added = self._with_images(manifest, images)
        manifest = replace(manifest, failures=self._logs.append(manifest.failures, "failures", _lines(failures)))
        for version_id, numbers in (retire or {}).items():
            series = manifest.series[version_id]
            kept = {number: shard for number, shard in series.shards.items() if number not in numbers}
            manifest = _with_series(manifest, version_id, replace(series, shards=kept))
        self._commit(manifest)
        self._added.update(added)

    def replace_failures(self, failures: Iterable[Failure]) -> None:
        self._commit(replace(self.manifest, failures=self._logs.append((), "failures", _lines(failures))))

    def make_current(self, version_id: str) -> None:
        group = self.manifest.series[version_id].version.group
        self._commit(replace(self.manifest, current={**self.manifest.current, group: version_id}))

    def drop_version(self, version_id: str) -> None:
        series = {id_: series for id_, series in self.manifest.series.items() if id_ != version_id}
        # A group whose current version goes falls back on its newest other one.
        current = {each.version.group: id_ for id_, each in series.items()}
        current |= {group: id_ for group, id_ in self.manifest.current.items() if id_ != version_id}
        self._commit(replace(self.manifest, series=series, current=current))

    def become_mirror(self, origin: Manifest) -> None:
        """Every file that `origin` lists must be here already."""
        self._install(replace(origin, is_mirror=True))

    def compact_index(self) -> None:
        """Write the index again without the entries that later ones have replaced."""
        snapshot, manifest = self.snapshot(), self.manifest
        if len(rows := snapshot.catalog.rows.tobytes()) < sum(part.size for part in manifest.images):
            manifest = replace(manifest, images=self._logs.append((), "images", rows))
        for version_id, series in self.manifest.series.items():
            entries = snapshot.locations(version_id).entries.tobytes()
            if len(entries) < sum(part.size for part in series.locations):
                locations = self._logs.append((), version_id, entries)
                manifest = _with_series(manifest, version_id, replace(series, locations=locations))
        if manifest is not self.manifest:
            self._commit(manifest)

    def _with_shards(self, manifest: Manifest, shards: Sequence[SealedShard]) -> Manifest:
        for sealed in shards:
            version_id, number = sealed.version_id, manifest.next_shard
            series = manifest.series.get(version_id) or self._new_series(*self._declared[version_id])
            replace_durably(sealed.path, self.root / shard_file(version_id, number))
            entries = sealed.locations.copy()
            entries["shard"] = number
            locations = self._logs.append(series.locations, version_id, entries.tobytes())
            series = replace(series, shards={**series.shards, number: sealed.entry}, locations=locations)
            current = {**manifest.current}
            current.setdefault(series.version.group, version_id)
            manifest = replace(_with_series(manifest, version_id, series), next_shard=number + 1, current=current)
        return manifest

    def _new_series(self, version: Version, attachments: Mapping[str, bytes]) -> Series:
        return Series(
            version, attachments={name: self._logs.append((), name, data)[0] for name, data in attachments.items()}
        )

    def _with_images(self, manifest: Manifest, images: Sequence[ImageEntry]) -> tuple[Manifest, dict[str, int]]:
        if not images:
            return manifest, {}
        sources = {source: index for index, source in enumerate(manifest.sources)}
        added: dict[str, int] = {}
        rows = []
        for image in images:
            position = self._added.get(image.id, self._catalog.position(image.id))
            if position is None:
                position = added.setdefault(image.id, len(self._catalog) + len(self._added) + len(added))
            rows.append(image_row(image, position, sources.setdefault(image.source, len(sources))))
        ids = self._logs.append(manifest.ids, "ids", encode_ids(added))
        log = self._logs.append(manifest.images, "images", np.array(rows, IMAGE).tobytes())
        return replace(manifest, sources=tuple(sources), ids=ids, images=log), added

    def _commit(self, manifest: Manifest) -> None:
        own_id = secrets.token_hex(8) if manifest.is_mirror else manifest.id  # it parts from its origin
        self._install(replace(manifest, id=own_id, is_mirror=False, generation=self.manifest.generation + 1))

    def _install(self, manifest: Manifest) -> None:
        write_manifest(self.root, manifest, self.scratch)
        before, self.manifest = self.manifest, manifest
        for name in before.files.keys() - manifest.files.keys():
            for path in copies(self.root, name):
                path.unlink(missing_ok=True)


def _with_series(manifest: Manifest, version_id: str, series: Series) -> Manifest:
    return replace(manifest, series={**manifest.series, version_id: series})


def _lines(failures: Iterable[Failure]) -> bytes:
    return msgspec.json.Encoder().encode_lines(failures)


def _other_recipe(root: Path, stored: Version, wanted: Version) -> ConflictError:
    theirs, ours = ({"weights": each.models, **each.recipe} for each in (stored, wanted))
    return ConflictError(
        f"The {stored.group} in {root} were made by another recipe:"
        f"{describe_differences(theirs, ours, 'in the store', 'now')}\n"
        "Use the store's settings (`featshard info` shows them), or write to a new store."
    )
