"""Takes images out of a store, with all that they have ever been called or held.

One commit takes them out of the index, and marks the shards that hold their records. The writer then replaces those.
"""

from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from featshard.store.layout.attachments import without_images
from featshard.store.layout.catalog import IMAGE, nameless
from featshard.store.layout.copies import read_log
from featshard.store.layout.locations import LOCATION, among, record_keys
from featshard.store.layout.logs import LogWriter
from featshard.store.layout.manifest import NO_SOURCE, Log, Series, Source
from featshard.store.layout.slots import MOVED
from featshard.store.snapshot import Failure, Snapshot, failure_lines
from featshard.store.writer import StoreWriter


class Removal:
    """Of the images at `positions`, of the failures with the ids `failed`, and of the old ids in `old_slots`, whose
    images may stay. Nothing changes before `carry_out`."""

    def __init__(
        self,
        snapshot: Snapshot,
        positions: Collection[int],
        failed: Collection[str] = (),
        old_slots: Collection[int] = (),
    ) -> None:
        self._snapshot, self._catalog, self._failed = snapshot, snapshot.catalog, failed
        self.ids = [self._catalog.id(position) for position in sorted(positions)]
        self._stays = np.ones(len(self._catalog), bool)
        self._stays[list(positions)] = False
        is_theirs = np.isin(self._catalog.slots.position_array, list(positions))
        self._slots: list[int] = np.flatnonzero(is_theirs).tolist()
        self._old_slots = sorted(slot for slot in old_slots if not is_theirs[slot])
        history = self._catalog.history
        self._is_their_row = is_theirs[history["slot"]]
        self._held = history[np.flatnonzero(self._is_their_row & (history["source"] != MOVED))]
        self._copies = np.flatnonzero(among(self._catalog.rows["content"], self._held["content"]) & self._stays)

    def same_content(self) -> list[str]:
        """The ids of other images with a content that one of these has had. Its features stay for them."""
        return [self._catalog.id(position) for position in self._copies.tolist()]

    def old_ids(self) -> dict[str, str]:
        """Those that are erased although their images stay, each with its image's id."""
        catalog = self._catalog
        return {catalog.id_in(slot): catalog.id(catalog.slots.positions[slot]) for slot in self._old_slots}

    def files(self) -> Iterator[tuple[str, Source, bytes]]:
        """Each id, source and content that they have had."""
        for slot, source, content in self._held[["slot", "source", "content"]].tolist():
            yield self._catalog.id_in(slot), self._snapshot.manifest.sources[source], content

    def carry_out(self, writer: StoreWriter, on_progress: Callable[[int, int], None] = lambda *_: None) -> None:
        manifest, logs = self._snapshot.manifest, writer.logs
        starts, ends = self._catalog.spans_meaning(np.flatnonzero(~self._stays).tolist(), also=self._old_slots)
        history = self._catalog.history
        is_old = np.isin(history["slot"], self._old_slots)
        unnamed = self._unnamed(history[is_old & ~self._rows_to_drop])
        dropped = is_old | self._rows_to_drop
        sources = np.concatenate([history["source"][~dropped], unnamed["source"]])
        used = set(np.flatnonzero(np.bincount(sources[sources != MOVED])).tolist())
        without = replace(
            manifest,
            sources=tuple(source if at in used else NO_SOURCE for at, source in enumerate(manifest.sources)),
            ids=logs.cut(manifest.ids, "ids", starts, ends),
            images=logs.append(
                _without_rows(logs, manifest.images, "images", dropped, IMAGE), "images", unnamed.tobytes()
            ),
            failures=logs.append((), "failures", failure_lines(self._other_failures())),
            series={id_: self._without_records(logs, id_, series) for id_, series in manifest.series.items()},
        )
        writer.begin_erasing(without)
        writer.finish_erasing(on_progress)

    def _unnamed(self, rows: NDArray[Any]) -> NDArray[Any]:
        """The rows of an erased old id stay, since moves lead through them and they have the image's earlier digests.
        They lose all that tells of the name, and of the folder."""
        rows = nameless(rows)
        now = self._catalog.rows["source"][self._catalog.slots.position_array[rows["slot"]]]
        rows["source"] = np.where(rows["source"] == MOVED, rows["source"], now)
        return rows

    @cached_property
    def _contents(self) -> NDArray[Any]:
        """Those that no image has any more."""
        held: NDArray[Any] = self._held["content"]
        return held.compress(~among(held, self._catalog.rows["content"][self._copies]))

    @cached_property
    def _rows_to_drop(self) -> NDArray[np.bool_]:
        """Another id may have held their content before it was edited."""
        dropped = among(self._catalog.history["content"], self._contents)
        dropped |= self._is_their_row
        return dropped

    def _other_failures(self) -> list[Failure]:
        ids = (self._catalog.id_in(slot) for slot in self._slots)
        free = {each for each in ids if (at := self._catalog.position(each)) is None or not self._stays[at]}
        free.update(self._failed)
        return [each for each in self._snapshot.failures() if each.id not in free]

    def _without_records(self, logs: LogWriter, version_id: str, series: Series) -> Series:
        rows, storage = self._catalog.history.compress(self._rows_to_drop), self._snapshot.storage
        keys = record_keys(series.version, rows["content"], rows["boxes_digest"])
        keys = keys[~among(keys, self._catalog.keys(series.version, self._copies))]
        entries = np.frombuffer(read_log(storage, series.locations), LOCATION)  # also those in shards that have gone
        dropped, shards = among(entries["key"], keys), dict(series.shards)
        numbers, counts = np.unique(entries["shard"][dropped], return_counts=True)
        for number, count in zip(numbers.tolist(), counts.tolist(), strict=True):
            if number in shards:
                shards[number] = replace(shards[number], records=shards[number].records - count, holds_removed=True)
        attachments = dict(series.attachments)
        for name, part in series.attachments.items():
            if edited := without_images(bytes(read_log(storage, (part,))), self._contents):
                attachments[name] = logs.whole(name, edited)
        return replace(
            series,
            shards={number: shard for number, shard in shards.items() if shard.records},
            locations=_without_rows(logs, series.locations, version_id, dropped, LOCATION),
            attachments=attachments,
        )


def _without_rows(logs: LogWriter, log: Log, kind: str, dropped: NDArray[np.bool_], row: np.dtype[Any]) -> Log:
    starts = np.flatnonzero(dropped) * row.itemsize
    return logs.cut(log, kind, starts, starts + row.itemsize)
