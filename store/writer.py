"""The one process that may change a store. Every change ends in one atomic replacement of the manifest."""

import secrets
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import numpy as np
from msgspec.structs import replace

from featshard.store.backends.opening import Location, open_storage
from featshard.store.backends.storage import Changes, Storage
from featshard.store.errors import ConflictError, DamagedStoreError, NoStoreError
from featshard.store.layout.catalog import Catalog, ImageEntry
from featshard.store.layout.copies import intact_manifests, intact_parts, read_log
from featshard.store.layout.enrolment import Enrolment
from featshard.store.layout.logs import LogWriter
from featshard.store.layout.manifest import (
    FORMAT,
    INDEX,
    MANIFEST,
    SHARDS,
    Manifest,
    Series,
    encode_manifest,
    shard_file,
)
from featshard.store.layout.shards import SealedShard
from featshard.store.layout.versions import Version, describe_differences
from featshard.store.outputs import disown
from featshard.store.rewriting import rewritten_shard
from featshard.store.snapshot import Failure, Snapshot, failure_lines

LOCK_PATIENCE = 3.0  # seconds: the service holds the lock for a moment to store an upload
ERASED_AT_ONCE = 128 << 20  # bytes of shards; each commit writes the whole manifest


@contextmanager
def open_writer(
    location: Location | Storage, *, create: bool = False, patience: float = LOCK_PATIENCE
) -> Iterator["StoreWriter"]:
    """Take the store for writing."""
    storage = open_storage(location)
    hold = storage.changing(patience)
    _manifests(storage, create)  # what is not a store is left untouched
    with hold as changes:
        intact = _manifests(storage, create)
        # The spare is ahead after a kill, or if an older manifest was put back; all that it lists was stored before it.
        ours = (each for each in intact if each.id == intact[0].id)
        newest = max(ours, key=lambda each: each.generation, default=Manifest(id=secrets.token_hex(8)))
        if intact != [newest] * len(storage.copies(MANIFEST)):
            changes.commit(encode_manifest(newest))
        writer = StoreWriter(storage, changes, newest)
        writer.removal_was_interrupted = any(each.is_erasing for each in intact)
        if not newest.is_mirror:  # it follows its origin
            with suppress(DamagedStoreError, OSError):  # `repair` and `vacuum` must get in, to mend that
                writer.finish_erasing()
        yield writer


def _manifests(storage: Storage, may_be_new: bool) -> list[Manifest]:
    try:
        return list(intact_manifests(storage, {}))
    except NoStoreError:
        if may_be_new:
            return []
        raise


class StoreWriter:
    def __init__(self, storage: Storage, changes: Changes, manifest: Manifest) -> None:
        self.storage, self.changes, self.manifest = storage, changes, manifest
        self.location = storage.location
        self.scratch, self.last_writer_was_killed = changes.scratch, changes.last_writer_was_killed
        self.at_opening, self.removal_was_interrupted = self.snapshot(), False
        self._enrolment: Enrolment | None = None
        self._declared: dict[str, tuple[Version, Mapping[str, bytes]]] = {}
        self.logs = LogWriter(storage, changes)

    def snapshot(self) -> Snapshot:
        return Snapshot(self.storage, self.manifest)

    def catalog(self) -> Catalog:
        """As it is now. It is read again only if it has changed since opening."""
        then, now = self.at_opening.manifest, self.manifest
        return (self.at_opening if (then.ids, then.images) == (now.ids, now.images) else self.snapshot()).catalog

    def declare(
        self, version: Version, *, beside_others: bool = False, attachments: Mapping[str, bytes] | None = None
    ) -> None:
        """Announce a version that shards will be published for. It is stored with the first of them.
        A second recipe for a group is refused, unless it is meant to stand `beside_others`."""
        current = self.manifest.current.get(version.group)
        if current and version.id not in self.manifest.series and not beside_others:
            raise _other_recipe(self.location, self.manifest.series[current].version, version)
        self._declared[version.id] = version, attachments or {}

    def publish(
        self,
        shards: Sequence[SealedShard] = (),
        images: Sequence[ImageEntry] = (),
        failures: Sequence[Failure] = (),
        *,
        retire: Mapping[str, Collection[int]] | None = None,
        moves: Mapping[str, str] | None = None,
        old_ids: Mapping[str, Sequence[str]] | None = None,
        are_copies: bool = False,
    ) -> None:
        """Add shards, images and failures, and remove the shards to `retire` by version, all at once.

        `moves` says which id each image that gives up its own has from now on: one among `images`, or a stored one.
        `old_ids` are those that any of `images` had in another store, first to last.
        If they `are_copies` from another store, their files are not looked at."""
        if not (shards or images or failures or retire or moves):
            return
        if images and not are_copies:
            disown(path for image in images if (path := image.source.path_of(image.id)))
        manifest = self._with_shards(self.manifest, shards)
        manifest, taken = self._with_images(manifest, images, moves or {}, old_ids or {})
        manifest = replace(manifest, failures=self.logs.append(manifest.failures, "failures", failure_lines(failures)))
        for version_id, numbers in (retire or {}).items():
            series = manifest.series[version_id]
            kept = {number: shard for number, shard in series.shards.items() if number not in numbers}
            manifest = _with_series(manifest, version_id, replace(series, shards=kept))
        self._commit(manifest)
        taken()

    def forget_old_ids(self, positions: Collection[int]) -> None:
        """For images that other pictures are about to overwrite, which their old ids must not find."""
        starts, ends = self.catalog().spans_meaning(positions, only_old=True)
        if len(starts):
            self._commit(replace(self.manifest, ids=self.logs.cut(self.manifest.ids, "ids", starts, ends)))

    def replace_failures(self, failures: Iterable[Failure]) -> None:
        self._commit(replace(self.manifest, failures=self.logs.append((), "failures", failure_lines(failures))))

    def replace_attachments(self, version_id: str, attachments: Mapping[str, bytes]) -> None:
        series = self.manifest.series[version_id]
        stored = {name: read_log(self.storage, (part,)) for name, part in series.attachments.items()}
        if parts := {name: self.logs.whole(name, data) for name, data in attachments.items() if data != stored[name]}:
            series = replace(series, attachments=series.attachments | parts)
            self._commit(_with_series(self.manifest, version_id, series))

    def make_current(self, version_id: str) -> None:
        group = self.manifest.series[version_id].version.group
        self._commit(replace(self.manifest, current={**self.manifest.current, group: version_id}))

    def drop_version(self, version_id: str) -> None:
        series = {id_: series for id_, series in self.manifest.series.items() if id_ != version_id}
        # A group whose current version goes falls back on its newest other one.
        current = {each.version.group: id_ for id_, each in series.items()}
        current |= {group: id_ for group, id_ in self.manifest.current.items() if id_ != version_id}
        self._commit(replace(self.manifest, series=series, current=current))

    def restore_index(self, manifest: Manifest) -> None:
        """Write each damaged copy of an index file again from the other one."""
        for part in manifest.parts():
            for copy in set(self.storage.copies(part.file)) - set(intact_parts(self.storage, part, {})):
                self.changes.write(copy, read_log(self.storage, (part,)))

    def remove_unlisted(self) -> None:
        """What a killed writer had stored, but not yet listed."""
        listed = {copy for name in self.manifest.files for copy in self.storage.copies(name)}
        for name in set(self.changes.names()) - listed:
            if name.startswith((f"{SHARDS}/", *self.storage.copies(f"{INDEX}/"))):
                self.changes.delete(name)

    def become_mirror(self, origin: Manifest) -> None:
        """One copy of every file that `origin` lists must be here already."""
        self.restore_index(origin)
        self._install(replace(origin, is_mirror=True))
        self.remove_unlisted()  # what an interrupted run left may hold images that have been removed since

    def begin_erasing(self, without_images: Manifest) -> None:
        """From this commit on the images are gone, and whichever writer comes next erases what is left of them."""
        self._commit(replace(without_images, removals=self.manifest.removals + 1, is_erasing=True))
        self._enrolment = None

    def finish_erasing(self, on_progress: Callable[[int, int], None] = lambda done, total: None) -> None:
        """A few shards at a time, so the disk needs little room."""
        if not self.manifest.is_erasing:
            return
        self.remove_unlisted()
        snapshot, done = self.snapshot(), 0
        total = sum(shard.holds_removed for shard in self.manifest.shards())
        for version_id, series in snapshot.manifest.series.items():
            if not (numbers := [number for number, shard in series.shards.items() if shard.holds_removed]):
                continue
            kept = snapshot.locations(version_id).counting_in(numbers)
            rounds = np.cumsum([series.shards[number].size for number in numbers]) // ERASED_AT_ONCE
            for some in map(list, np.split(np.array(numbers, object), np.flatnonzero(np.diff(rounds)) + 1)):
                new = [x for n in some for x in rewritten_shard(snapshot, version_id, {n: kept[n]}, self.scratch)]
                self.publish(new, retire={version_id: some})
                on_progress(done := done + len(some), total)
        self._commit(replace(self.manifest, is_erasing=False))
        self.at_opening = self.snapshot()

    def compact_index(self) -> None:
        """Write the index again without the entries that later ones have replaced."""
        snapshot, manifest = self.snapshot(), self.manifest
        if len(rows := snapshot.catalog.compacted().tobytes()) < sum(part.size for part in manifest.images):
            manifest = replace(manifest, images=self.logs.append((), "images", rows))
        for version_id, series in self.manifest.series.items():
            entries = snapshot.locations(version_id).entries.tobytes()
            if len(entries) < sum(part.size for part in series.locations):
                locations = self.logs.append((), version_id, entries)
                manifest = _with_series(manifest, version_id, replace(series, locations=locations))
        if manifest is not self.manifest:
            self._commit(manifest)

    def _with_shards(self, manifest: Manifest, shards: Sequence[SealedShard]) -> Manifest:
        for sealed in shards:
            version_id, number = sealed.version_id, manifest.next_shard
            series = manifest.series.get(version_id) or self._new_series(*self._declared[version_id])
            self.changes.put(shard_file(version_id, number), sealed.path)
            entries = sealed.locations.copy()
            entries["shard"] = number
            locations = self.logs.append(series.locations, version_id, entries.tobytes())
            series = replace(series, shards={**series.shards, number: sealed.entry}, locations=locations)
            current = {**manifest.current}
            current.setdefault(series.version.group, version_id)
            manifest = replace(_with_series(manifest, version_id, series), next_shard=number + 1, current=current)
        return manifest

    def _new_series(self, version: Version, attachments: Mapping[str, bytes]) -> Series:
        return Series(version, attachments={name: self.logs.whole(name, data) for name, data in attachments.items()})

    def _with_images(
        self,
        manifest: Manifest,
        images: Sequence[ImageEntry],
        moves: Mapping[str, str],
        old_ids: Mapping[str, Sequence[str]],
    ) -> tuple[Manifest, Callable[[], None]]:
        """The function is for when the manifest has been committed."""
        if not (images or moves):
            return manifest, lambda: None
        self._enrolment = self._enrolment or Enrolment(self.catalog())
        new = self._enrolment.of(images, moves, old_ids, manifest.sources)
        ids, log = self.logs.append(manifest.ids, "ids", new.ids), self.logs.append(manifest.images, "images", new.rows)
        return replace(manifest, sources=new.sources, ids=ids, images=log), new.accept

    def _commit(self, manifest: Manifest) -> None:
        own_id = secrets.token_hex(8) if manifest.is_mirror else manifest.id  # it parts from its origin
        generation = self.manifest.generation + 1
        self._install(replace(manifest, format=FORMAT, id=own_id, is_mirror=False, generation=generation))

    def _install(self, manifest: Manifest) -> None:
        self.changes.commit(encode_manifest(manifest))
        before, self.manifest = self.manifest, manifest
        for name in before.files.keys() - manifest.files.keys():
            for copy in self.storage.copies(name):
                self.changes.delete(copy)


def _with_series(manifest: Manifest, version_id: str, series: Series) -> Manifest:
    return replace(manifest, series={**manifest.series, version_id: series})


def _other_recipe(location: str, stored: Version, wanted: Version) -> ConflictError:
    theirs, ours = ({"weights": each.models, **each.recipe} for each in (stored, wanted))
    return ConflictError(
        f"The {stored.group} in {location} were made by another recipe:"
        f"{describe_differences(theirs, ours, 'in the store', 'now')}\n"
        "Use the store's settings (`featshard info --verbose` shows them), or write to a new store."
    )
