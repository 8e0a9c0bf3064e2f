"""Decides what each input still needs, and keeps the account of what became of it."""

from collections import Counter, deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from featshard.extract.images import ImageError, read_image_file
from featshard.pipelines.extraction.collector import collector_paused
from featshard.pipelines.extraction.given_boxes import Boxes, boxes_digest
from featshard.pipelines.extraction.identity import Input
from featshard.pipelines.extraction.scanning import printable
from featshard.store.layout.catalog import ImageEntry, content_digest
from featshard.store.layout.locations import KEY, record_keys
from featshard.store.layout.versions import Version
from featshard.store.presence import exists
from featshard.store.snapshot import Failure, Snapshot
from featshard.store.threads import map_ahead

HASHING_THREADS = 4
HASHING_CHUNK = 64
SIZES_KEPT = 1 << 16
Size = tuple[int, int]
Subject = tuple[bytes, int]  # what features depend on: an image's content and the digest of its given boxes


class WorkItem(NamedTuple):
    path: str
    content: bytes
    groups: tuple[str, ...]
    boxes: Boxes | None = None

    @property
    def subject(self) -> Subject:
        return _subject(self.content, self.boxes)

    def key(self, version: Version) -> bytes:
        return _keys([self.subject], version).tobytes()


class Cache:
    """Which records a store already has that are good enough for this job."""

    def __init__(
        self, snapshot: Snapshot, versions: Mapping[str, Version], *, float32_only: bool, recompute: bool = False
    ) -> None:
        self._snapshot = snapshot
        self._versions = versions
        self._usable_shards: dict[str, NDArray[np.bool_]] = {}
        for group, version in versions.items():
            if series := snapshot.manifest.series.get(version.id):
                snapshot.check_sizes(version.id)
                usable = self._usable_shards[group] = np.zeros(snapshot.manifest.next_shard, bool)
                for number, shard in series.shards.items():
                    usable[number] = not recompute and (shard.precision == "float32" or not float32_only)

    def missing_groups(self, subjects: Sequence[Subject]) -> list[tuple[str, ...]]:
        stored = [self._has(group, _keys(subjects, version)).tolist() for group, version in self._versions.items()]
        return [
            tuple(group for group, has in zip(self._versions, row, strict=True) if not has)
            for row in zip(*stored, strict=True)
        ]

    def _has(self, group: str, keys: NDArray[Any]) -> NDArray[np.bool_]:
        has = np.zeros(len(keys), bool)
        if group in self._usable_shards:
            locations = self._snapshot.locations(self._versions[group].id)
            places = locations.find(keys)
            has[places >= 0] = self._usable_shards[group][locations.entries["shard"][places[places >= 0]]]
        return has


class Plan:
    """New and changed files are read and hashed a little ahead of the workers, so a large job starts at
    once. Files with equal content become one work item."""

    @collector_paused()
    def __init__(
        self, inputs: Sequence[Input], snapshot: Snapshot, versions: Mapping[str, Version], cache: Cache
    ) -> None:
        self.total = len(inputs)
        self.extracted = self.cached = 0
        self.new: set[str] = set()  # ids
        self.replaced: set[str] = set()
        self.failures: list[Failure] = []
        self.ready: deque[WorkItem] = deque()
        self._groups, self._cache = tuple(versions), cache
        self._stored_size = lru_cache(SIZES_KEPT)(snapshot.catalog.size_of)  # it goes through all of an image's copies
        self._new_entries: list[ImageEntry] = []
        self._failures_taken = 0
        self._waiting: dict[Subject, list[Input]] = {}
        self._finished: dict[Subject, Size] = {}
        self._records_to_make: Counter[str] = Counter()
        unchanged = [(each, each.stored.content) for each in inputs if each.is_unchanged and each.stored]
        self._sort(unchanged)
        changed = [each for each in inputs if not each.is_unchanged]
        self._unread = len(changed)
        self._hashed = hashed_in_chunks(changed)

    @property
    def settled(self) -> int:
        return self.extracted + self.cached + len(self.failures)

    @property
    def is_fully_read(self) -> bool:
        return not self._unread

    def records_to_make(self) -> dict[str, int]:
        """By group; an upper bound until every file has been read."""
        counts = {group: self._records_to_make[group] + self._unread for group in self._groups}
        return {group: count for group, count in counts.items() if count}

    def read_more(self) -> bool:
        """Hash a few more files. False when none is left."""
        chunk = next(self._hashed, [])
        self._unread -= len(chunk)
        self._sort([(each, content) for each, content in chunk if isinstance(content, bytes)])
        self.failures += [_failure(each, reason) for each, reason in chunk if isinstance(reason, str)]
        return bool(chunk)

    def work(self) -> Iterator[WorkItem]:
        while self.ready or self.read_more():
            if self.ready:
                yield self.ready.popleft()

    def succeed(self, item: WorkItem, size: Size) -> None:
        self._finished[item.subject] = size
        inputs = self._close(item)
        self.extracted += 1
        self.cached += len(inputs) - 1
        for each in inputs:
            self._enter(each, item.subject, size)

    def fail(self, item: WorkItem, reason: str, *, killed_worker: bool = False) -> None:
        self.failures += [_failure(each, reason, killed_worker) for each in self._close(item)]

    def take_news(self) -> tuple[list[ImageEntry], list[Failure]]:
        """The entries and failures that the store has not been told of."""
        news = self._new_entries, self.failures[self._failures_taken :]
        self._new_entries, self._failures_taken = [], len(self.failures)
        return news

    def close(self) -> None:
        self._hashed.close()

    def _sort(self, inputs: Sequence[tuple[Input, bytes]]) -> None:
        subjects = [_subject(content, each.boxes) for each, content in inputs]
        for (each, content), subject, missing in zip(
            inputs, subjects, self._cache.missing_groups(subjects), strict=True
        ):
            if size := self._finished.get(subject) or (None if missing else self._known_size(each, content)):
                self.cached += 1
                self._enter(each, subject, size)
            elif subject in self._waiting:
                self._waiting[subject].append(each)
            else:
                self._waiting[subject] = [each]
                self.ready.append(WorkItem(each.file.path, content, missing or self._groups, each.boxes))
                self._records_to_make.update(self.ready[-1].groups)

    def _known_size(self, each: Input, content: bytes) -> Size | None:
        if each.stored and each.stored.content == content:
            return each.stored.width, each.stored.height
        return self._stored_size(content)

    def _close(self, item: WorkItem) -> list[Input]:
        self._records_to_make.subtract(item.groups)
        return self._waiting.pop(item.subject)

    def _enter(self, each: Input, subject: Subject, size: Size) -> None:
        content, digest = subject
        stored, source = each.stored, each.file.source
        if stored and each.boxes is None:  # a job without boxes must not cut the image off from its regions
            digest = stored.boxes_digest
        if stored and stored.source != source and stored.content == content:
            earlier = stored.source.path_of(each.id)
            if earlier and exists(earlier):
                source = stored.source  # only a move hands the id over; a copy may later be edited
        entry = ImageEntry(each.id, source, content, each.file.stamp, *size, digest)
        if not stored or stored.content != content:
            (self.replaced if stored else self.new).add(each.id)
        if entry != stored:
            self._new_entries.append(entry)


def _subject(content: bytes, boxes: Boxes | None) -> Subject:
    return content, 0 if boxes is None else boxes_digest(boxes)


def _keys(subjects: Sequence[Subject], version: Version) -> NDArray[Any]:
    contents = np.frombuffer(b"".join(content for content, _ in subjects), KEY)
    return record_keys(version, contents, np.array([digest for _, digest in subjects], np.uint64))


def hashed_in_chunks(inputs: Sequence[Input]) -> Generator[list[tuple[Input, bytes | str]], None, None]:
    """Each with its content, or the reason why it has none."""
    chunks = (inputs[start : start + HASHING_CHUNK] for start in range(0, len(inputs), HASHING_CHUNK))
    return map_ahead(_hash_files, chunks, threads=HASHING_THREADS, ahead=HASHING_THREADS)


def _hash_files(inputs: Sequence[Input]) -> list[tuple[Input, bytes | str]]:
    return [(each, _content_or_reason(each)) for each in inputs]


def _content_or_reason(each: Input) -> bytes | str:
    try:
        return each.file.error or each.content or content_digest(read_image_file(each.file.path))
    except ImageError as error:
        return str(error)


def _failure(each: Input, reason: str, killed_worker: bool = False) -> Failure:
    kept = " (its earlier features are kept)" if each.stored else ""
    return Failure(each.id, printable(each.file.path), reason + kept, killed_worker)
