"""Carries out a copy: all records first and the images last, so that no reader sees half of an image."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from featshard.store.errors import DamagedStoreError
from featshard.store.layout.attachments import ATTACHMENT
from featshard.store.layout.shards import SealedShard
from featshard.store.snapshot import Failure, Snapshot
from featshard.store.upkeep.copy.detectors import joined_detectors
from featshard.store.upkeep.copy.images import enter_images, enter_moves
from featshard.store.upkeep.copy.plan import Plan
from featshard.store.upkeep.copy.shards import SHARD_BYTES, copied_shards
from featshard.store.writer import StoreWriter

SHARDS_AT_ONCE = 64
Progress = Callable[[str, int, int], None]


class _Failed(NamedTuple):
    failure: Failure
    had_image: bool  # in its own store, from before the file went bad


class Copying:
    def __init__(self, writer: StoreWriter, progress: Progress) -> None:
        self.new = self.replaced = self.bytes = 0
        self._writer, self._progress = writer, progress
        self._waiting: list[SealedShard] = []

    def run(self, plan: Plan) -> None:
        """If a writer takes a file from under it, this raises before any image is entered, and can be run again."""
        writer = self._writer
        attachments = {id_: {ATTACHMENT: x} for id_, x in joined_detectors([plan.own, *plan.shares]).items()}
        failures = [x for share in plan.shares if share.is_whole for x in _failures(share.snapshot, share.prefix)]
        try:
            self._copy_records(plan, attachments)
        except DamagedStoreError:
            self._publish()
            raise
        for source in (share.snapshot for share in plan.shares):
            if Snapshot(source.storage).manifest.removals != source.manifest.removals:
                raise DamagedStoreError(f"Images were removed from {source.location} during the copy.")
        for version_id in attachments.keys() & writer.manifest.series.keys():
            writer.replace_attachments(version_id, attachments[version_id])
        enter_moves(plan.own, writer)
        for share in plan.shares:
            new, replaced = enter_images(share, writer, partial(self._progress, "Listing images"))
            self.new, self.replaced = self.new + new, self.replaced + replaced
        for group, version in plan.current.items():
            if version.id in writer.manifest.series and writer.manifest.current[group] != version.id:
                writer.make_current(version.id)
        self._join_failures(plan.own.snapshot, failures)

    def _copy_records(self, plan: Plan, attachments: dict[str, dict[str, bytes]]) -> None:
        current, done, total = {version.id for version in plan.current.values()}, 0, plan.bytes
        # A group's first version becomes its current one.
        for load in sorted(plan.loads, key=lambda load: load.version.id not in current):
            self._writer.declare(load.version, beside_others=True, attachments=attachments.get(load.version.id))
            with closing(copied_shards(load, self._writer.scratch)) as shards:
                for shard in shards:
                    self._add(shard)
                    self._progress("Copying bytes", done := done + int(shard.locations["size"].sum()), total)
        self._publish()

    def _add(self, shard: SealedShard) -> None:
        self._waiting.append(shard)
        if len(self._waiting) >= SHARDS_AT_ONCE or sum(each.entry.size for each in self._waiting) >= SHARD_BYTES // 2:
            self._publish()

    def _publish(self) -> None:
        shards, self._waiting = self._waiting, []
        self._writer.publish(shards)
        self.bytes += sum(shard.entry.size for shard in shards)

    def _join_failures(self, then: Snapshot, theirs: list[_Failed]) -> None:
        """A failure goes if another store has the image."""
        ours = (now := self._writer.snapshot()).failures()
        kept = [x for x in ours if _has_image(then, x) or not _has_image(now, x)]
        joined = {x.id: x for x, had_image in theirs if not _has_image(then if had_image else now, x)}
        for each in ours:
            joined.pop(each.id, None)
        if (failures := [*kept, *joined.values()]) != ours:
            self._writer.replace_failures(failures)


def _has_image(snapshot: Snapshot, failure: Failure) -> bool:
    return snapshot.catalog.position(failure.id) is not None


def _failures(snapshot: Snapshot, prefix: str) -> list[_Failed]:
    return [_Failed(replace(x, id=prefix + x.id), _has_image(snapshot, x)) for x in snapshot.failures()]


def has_strays(snapshot: Snapshot) -> bool:
    """Whether it has records that none of its images has ever had: those of an interrupted copy, whose images the
    next one did not bring. Given boxes change only the first half of a key."""
    known = snapshot.catalog.history["content"].copy().view("<u8")[1::2]
    keys = (snapshot.locations(version_id).entries["key"] for version_id in snapshot.manifest.series)
    return not all(np.isin(each.copy().view("<u8")[1::2], known).all() for each in keys)
