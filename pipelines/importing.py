"""The import job: another tool's feature files in, published shards out."""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from featshard.pipelines.imported_layout import conformed, imported_versions
from featshard.pipelines.paths import PathLike, user_path, user_paths
from featshard.pipelines.reporting import Reporter
from featshard.pipelines.scanning import check_name, printable
from featshard.store import FeatshardError, records
from featshard.store.catalog import ImageEntry, content_digest
from featshard.store.formats import Format
from featshard.store.formats.codecs import codec
from featshard.store.formats.rows import Features, Row, RowError
from featshard.store.image_names import file_name
from featshard.store.manifest import Source
from featshard.store.shards import ShardWriter
from featshard.store.snapshot import Failure
from featshard.store.versions import Version
from featshard.store.writer import StoreWriter, open_writer

ROWS_SAMPLED = 15
SHARD_BYTES = 256 << 20
SHARD_IMAGES = 20_000
LONGEST_ID = 512


@dataclass
class ImportReport:
    imported: int = 0
    cached: int = 0  # stored already, or repeated in the files
    failed: int = 0
    seconds: float = 0
    failures: list[Failure] = field(default_factory=list)


def import_features(
    files: PathLike | Sequence[PathLike],
    store: PathLike,
    *,
    format: Format,
    detector: str = "unknown",
    labels: PathLike | None = None,
    captions: PathLike | None = None,
    name: str | None = None,
    replace: bool = False,
    reporter: Reporter | None = None,
) -> ImportReport:
    """Add the rows of `files` that `store` lacks. The arguments are the options of `featshard import`.
    A row that cannot be read is listed in the report, and the others are kept."""
    started, read, paths = time.monotonic(), codec(format).read, user_paths(files)
    reporter = reporter or Reporter()
    check_name(name)
    samples = [sample for path in paths for sample in _samples(path, read, format)]
    versions = imported_versions(samples, detector, None if labels is None else user_path(labels))
    del samples
    file_names = {} if captions is None else _file_names(captions)
    with open_writer(user_path(store), create=True) as writer:
        for version in versions.values():
            writer.declare(version)
        sources = {path: Source(name or "", printable(os.path.realpath(path)), imported=True) for path in paths}
        folders, earlier = {source.folder for source in sources.values()}, writer.at_opening.failures()
        if any(failure.path in folders for failure in earlier):
            writer.replace_failures(failure for failure in earlier if failure.path not in folders)
        job = _Import(writer, versions, replace)
        for path, source in sources.items():
            for row in read(path):
                image = file_names.get(row.name, row.name)
                job.take(row, f"{name}/{image}" if name else image, source)
                reporter.count("Importing", job.report.imported + job.report.cached + job.report.failed)
        job.publish()
    job.report.seconds = time.monotonic() - started
    return job.report


class _Import:
    def __init__(self, writer: StoreWriter, versions: Mapping[str, Version], replace: bool) -> None:
        snapshot = writer.at_opening
        self.report = ImportReport()
        self._writer, self._catalog, self._replace = writer, snapshot.catalog, replace
        self._versions = {
            group: snapshot.manifest.series[each.id].version if each.id in snapshot.manifest.series else each
            for group, each in versions.items()
        }
        self._is_stored = snapshot.has_records(versions.values())
        self._seen: dict[str, bytes] = {}
        self._begin_shards()

    def take(self, row: Row, image_id: str, source: Source) -> None:
        try:
            is_new = self._add(row, image_id, source)
        except RowError as error:
            self._failures.append(Failure(image_id[:LONGEST_ID], source.folder, f"{row.place}: {error}"))
            self.report.failed += 1
            return
        self.report.imported += is_new
        self.report.cached += not is_new
        if sum(shard.size for shard in self._shards.values()) >= SHARD_BYTES or len(self._entries) >= SHARD_IMAGES:
            self.publish()

    def publish(self) -> None:
        self._writer.publish(
            [each.seal() for each in self._shards.values() if len(each)], self._entries, self._failures
        )
        self.report.failures += self._failures
        self._begin_shards()

    def _begin_shards(self) -> None:
        self._shards = {
            group: ShardWriter(self._writer.scratch, version, device="imported", precision="float32")
            for group, version in self._versions.items()
        }
        self._entries: list[ImageEntry] = []
        self._failures: list[Failure] = []

    def _add(self, row: Row, image_id: str, source: Source) -> bool:
        position = self._catalog.position(image_id)
        stored = None if position is None else self._catalog.entry(position)
        is_whole = position is not None and bool(self._is_stored[position])
        if stored and is_whole and stored.stamp == row.stamp and image_id not in self._seen:
            self._seen[image_id] = stored.content
            return False
        features = row.decode()
        if not row.name or len(image_id) > LONGEST_ID or not image_id.isprintable():
            raise RowError("its id is empty, too long, or holds a control character")
        groups = conformed(features, self._versions)
        content = content_digest(b"".join(array.tobytes() for each in groups.values() for array in each.values()))
        if image_id in self._seen:
            if self._seen[image_id] != content:
                raise RowError(f"an earlier row gave {image_id} other features, which are kept")
            return False
        if stored and stored.content != content and not self._replace:
            raise RowError(f"the store has other features for {image_id}; --name keeps both, --replace takes these")
        self._seen[image_id] = content
        self._entries.append(ImageEntry(image_id, source, content, row.stamp, *features.size))
        if stored and is_whole and stored.content == content:
            return False
        for group, version in self._versions.items():
            self._shards[group].add(records.encode(content, version.fields, groups[group]))
        return True


def _samples(path: Path, read: Callable[[Path], Iterator[Row]], format: str) -> list[Features]:
    """The first rows, so that a wrong file or format is refused before anything is written."""
    samples, problems = [], []
    with closing(read(path)) as rows:  # type: ignore[type-var]
        for row in islice(rows, ROWS_SAMPLED):
            try:
                samples.append(row.decode())
            except RowError as error:
                problems.append(f"{row.place}: {error}")
    if not samples:
        raise FeatshardError(
            f"{path} is not in the {format} format: {problems[0] if problems else 'it has no features'}."
        )
    return samples


def _file_names(captions: PathLike) -> dict[str, str]:
    from featshard.captioner.data import read_caption_file

    return {number: file_name(image) for number, image in read_caption_file(captions).declared_ids().items()}
