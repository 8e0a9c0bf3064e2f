"""The import job: another tool's feature files in, published shards out."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from pathlib import Path

from featshard.pipelines.exchange.imported_layout import conformed, imported_versions
from featshard.pipelines.exchange.linking import link
from featshard.pipelines.exchange.mixing import UNKNOWN_DETECTOR, refuse_another_network
from featshard.pipelines.extraction.scanning import check_sources, printable
from featshard.pipelines.paths import PathLike, user_path, user_paths
from featshard.pipelines.reporting import Reporter
from featshard.store import FeatshardError, FeatureStore
from featshard.store.errors import ConflictError
from featshard.store.formats import ImportFormat
from featshard.store.formats.codecs import read_rows
from featshard.store.formats.rows import UNKNOWN_SIZE, Features, PassOver, Row, RowError
from featshard.store.layout import records
from featshard.store.layout.catalog import ImageEntry, content_digest
from featshard.store.layout.manifest import Source
from featshard.store.layout.records import Arrays
from featshard.store.layout.shards import ShardWriter
from featshard.store.layout.versions import IMPORTED, Version
from featshard.store.names import as_path, file_name
from featshard.store.presence import exists
from featshard.store.snapshot import Failure, snapshot_if_any
from featshard.store.wording import examples
from featshard.store.writer import StoreWriter, open_writer

ROWS_SAMPLED = 15
SHARD_BYTES = 256 << 20
SHARD_IMAGES = 20_000
LONGEST_ID = 512
MOST_NOTES = 20


@dataclass
class ImportReport:
    imported: int = 0
    cached: int = 0  # stored already, or repeated in the files
    failed: int = 0
    seconds: float = 0
    failures: list[Failure] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)  # the kinds of array, column and file that were not used
    linked: int = 0  # to photographs


def import_features(
    files: PathLike | Sequence[PathLike],
    store: PathLike,
    *,
    format: ImportFormat | None = None,
    detector: str | None = None,
    labels: PathLike | None = None,
    captions: PathLike | None = None,
    image_column: str | None = None,
    caption_column: str | None = None,
    images: PathLike | Sequence[PathLike] | None = None,
    name: str | None = None,
    replace: bool = False,
    reporter: Reporter | None = None,
) -> ImportReport:
    """Add the rows of `files` that `store` lacks. The arguments are the options of `featshard import`.
    A row that cannot be read is listed in the report, and the others are kept."""
    started, report, reporter = time.monotonic(), ImportReport(), reporter or Reporter()
    paths = [_with_att(path) for path in user_paths(files)]
    check_sources([*paths, *user_paths(images or [])], name)
    pass_over = partial(_note, report.passed_over, reporter)
    samples, rows = _sampled(paths[0], format, pass_over)
    versions = imported_versions(samples, detector or UNKNOWN_DETECTOR, None if labels is None else user_path(labels))
    if snapshot_if_any(store) is None:  # one that exists may know more labels
        _fitting(paths[0], samples, versions)
    declared = {} if captions is None else _declared_names(captions, image_column, caption_column)
    with open_writer(store, create=True) as writer:
        versions = {group: _declared(writer, version, labels) for group, version in versions.items()}
        sources = {path: Source(name or "", printable(os.path.realpath(path)), imported=True) for path in paths}
        folders, earlier = {source.folder for source in sources.values()}, writer.at_opening.failures()
        if any(failure.path in folders for failure in earlier):
            writer.replace_failures(failure for failure in earlier if failure.path not in folders)
        job = _Import(writer, versions, replace, report)
        for path, source in sources.items():
            if path != paths[0]:
                samples, rows = _sampled(path, format, pass_over)
            fitting = _fitting(path, samples, versions)
            if detector is None:
                refuse_another_network(path, fitting, FeatureStore(writer.snapshot()))
            for row in rows:
                job.take(row, job.id_for(declared.get(row.name, row.name), source, row.name in declared), source)
                reporter.count("Importing", report.imported + report.cached + report.failed)
            job.publish()
        job.forget_mended_failures()
    if images:
        linking = link(store, images, name=name, reporter=reporter)
        report.linked, report.failed = linking.linked, report.failed + linking.failed
        report.failures += linking.failures
        if linking.not_found:
            reporter.message(f"Found no photograph for {examples(linking.not_found)}.")
    report.seconds = time.monotonic() - started
    return report


def _note(notes: list[str], reporter: Reporter, what: str) -> None:
    what = printable(what)[:LONGEST_ID] if len(notes) < MOST_NOTES else "further data"
    if what not in notes and len(notes) <= MOST_NOTES:
        notes.append(what)
        reporter.message(f"Passing over {what}.")


def _fitting(path: Path, samples: Sequence[Features], versions: Mapping[str, Version]) -> list[dict[str, Arrays]]:
    """A file without any is refused whole, so that the store does not list its every row as failed."""
    fitting = []
    for sample in samples:
        try:
            fitting.append(conformed(sample, versions))
        except RowError as error:
            problem = error
    if not fitting:
        raise FeatshardError(f"None of the first rows of {path} can be stored. Of one of them: {problem}.")
    return fitting


def _declared(writer: StoreWriter, version: Version, labels: PathLike | None) -> Version:
    """The store's own, if it has this version."""
    writer.declare(version)
    if (series := writer.manifest.series.get(version.id)) is None:
        return version
    if labels is not None and series.version.names != version.names:
        raise ConflictError(f"{writer.location} has other names for the labels than {labels}. Import into a new store.")
    writer.at_opening.check_sizes(version.id)
    return series.version


class _Import:
    def __init__(
        self, writer: StoreWriter, versions: Mapping[str, Version], replace: bool, report: ImportReport
    ) -> None:
        snapshot = writer.at_opening
        self.report = report
        self._writer, self._catalog, self._replace = writer, snapshot.catalog, replace
        self._versions, self._store = versions, FeatureStore(snapshot)
        self._is_stored = {group: snapshot.has_records([version]) for group, version in versions.items()}
        # Concepts follow from features, and are rightly lost with them.
        others = (each.version for each in snapshot.manifest.series.values())
        self._other_groups = {
            each.group: snapshot.has_records([each])
            for each in others
            if each.group not in versions and each.kind != "concepts"
        }
        imported = (each.version for each in snapshot.manifest.series.values() if IMPORTED in each.version.recipe)
        self._has_imported = [snapshot.has_records([version]) for version in imported]
        self._seen: dict[str, bytes | None] = {}  # each id's digest, unless it was never decoded
        self._begin_shards()

    def id_for(self, image: str, source: Source, is_declared: bool) -> str:
        """Version 0.1 dropped the folders of a caption file's names, and the images that it imported keep their ids."""
        whole, short = (
            printable(f"{source.name}/{each}" if source.name else each) for each in (image, file_name(image))
        )
        position = self._catalog.position(short) if is_declared and short != whole else None
        if position is not None and self._catalog.entry(position).source == source:
            return short
        # One that has been linked has its photograph's id.
        return self._catalog.id(self._catalog.resolve(whole)) if self._catalog.slots_with(whole) else whole

    def take(self, row: Row, image_id: str, source: Source) -> None:
        try:
            is_new = self._add(row, image_id, source)
        except RowError as error:
            self._failures.append(Failure(image_id[:LONGEST_ID], source.folder, printable(f"{row.place}: {error}")))
            self.report.failed += 1
            return
        self.report.imported += is_new
        self.report.cached += not is_new
        if sum(shard.size for shard in self._shards.values()) >= SHARD_BYTES or len(self._entries) >= SHARD_IMAGES:
            self.publish()

    def publish(self) -> None:
        # The store lists what it lacks. A row for an image that it has is only in this job's report.
        lacking = [each for each in self._failures if not self._is_whole(each.id)]
        self._writer.publish([each.seal() for each in self._shards.values() if len(each)], self._entries, lacking)
        self.report.failures += self._failures
        self._begin_shards()

    def forget_mended_failures(self) -> None:
        """Those of other files, whose images have now come."""
        failures, ours = self._writer.snapshot().failures(), set(self.report.failures)
        if len(kept := [each for each in failures if each in ours or each.id not in self._seen]) < len(failures):
            self._writer.replace_failures(kept)

    def _is_whole(self, image_id: str) -> bool:
        position = self._catalog.position(image_id)
        return image_id in self._seen or (
            position is not None and all(has[position] for has in self._is_stored.values())
        )

    def _begin_shards(self) -> None:
        self._shards = {
            group: ShardWriter(self._writer.scratch, version, device="imported", precision="float32")
            for group, version in self._versions.items()
        }
        self._entries: list[ImageEntry] = []
        self._failures: list[Failure] = []

    def _add(self, row: Row, image_id: str, source: Source) -> bool:
        """False if the store has these features already."""
        position = self._catalog.position(image_id)
        stored = None if position is None else self._catalog.entry(position)
        present = [group for group, has in self._is_stored.items() if position is not None and has[position]]
        is_whole = len(present) == len(self._versions)
        if stored and is_whole and stored.stamp == row.stamp and image_id not in self._seen:
            self._seen[image_id] = None
            return False
        features = row.decode()
        if not row.name or len(image_id) > LONGEST_ID or not image_id.isprintable():
            raise RowError("its id is empty, too long, or holds a control character")
        groups = conformed(features, self._versions)
        digest = _digest(image_id, groups)
        if image_id in self._seen:
            if (self._seen[image_id] or self._stored_digest(image_id, present)) != digest:
                raise RowError(f"an earlier row gave {image_id} other features, which are kept")
            return False
        agrees = self._stored_digest(image_id, present) == _digest(image_id, {each: groups[each] for each in present})
        is_same = is_whole and agrees
        entry = ImageEntry(image_id, source, digest, row.stamp, *features.size)
        if stored and stored.source.imported and agrees:  # it joins the groups that the image has
            size = (stored.width, stored.height) if features.size == UNKNOWN_SIZE else features.size
            entry = ImageEntry(image_id, source, stored.content, row.stamp, *size)
        elif stored and agrees and any(has[position] for has in self._has_imported):  # and stays linked
            if features.size not in (UNKNOWN_SIZE, (stored.width, stored.height)):
                raise RowError(f"it is for another size than the {stored.width}×{stored.height} of {image_id}")
            entry = stored
        elif stored:
            if lost := [group for group, has in self._other_groups.items() if has[position]]:
                raise RowError(
                    f"{image_id} is in the store, and would lose its {' and '.join(lost)}; --name keeps both"
                )
            if not self._replace:
                raise RowError(f"the store has other features for {image_id}; --name keeps both, --replace takes these")
        self._seen[image_id] = digest
        self._entries += [entry] if entry != stored else []
        for group, version in () if is_same else self._versions.items():
            self._shards[group].add(records.encode(entry.content, version.fields, groups[group]))
        return not is_same

    def _stored_digest(self, image_id: str, groups: Sequence[str]) -> bytes:
        return _digest(image_id, {group: self._store.get(image_id, self._versions[group].id) for group in groups})


def _digest(image_id: str, groups: Mapping[str, records.Arrays]) -> bytes:
    """With the id, because images that are equal in one group may differ in another."""
    arrays = (array.tobytes() for each in groups.values() for array in each.values())
    return content_digest(b"".join([image_id.encode(), *arrays]))


def _sampled(path: Path, format: str | None, pass_over: PassOver) -> tuple[list[Features], Iterator[Row]]:
    """The features of the first rows, so that a wrong file or format is refused at once; and all the rows.
    The file is read once, so it may be a pipe."""
    rows, first, samples, problems = read_rows(path, format, pass_over), [], [], []
    for row in islice(rows, ROWS_SAMPLED):
        try:
            samples.append(features := row.decode())
            first.append(row._replace(decode=partial(_given, features)))
        except RowError as error:
            problems.append(printable(f"{row.place}: {error}"))
            first.append(Row.unreadable(row.name, row.place, str(error)))
    if not samples:
        how = f" as {format}" if format else ""
        raise FeatshardError(f"{path} cannot be imported{how}: {problems[-1] if problems else 'it has no features'}.")
    return samples, chain(first, rows)


def _with_att(path: Path) -> Path:
    """The peer's scripts name its three folders by what they begin with."""
    return path if exists(path) or not exists(Path(f"{path}_att")) else Path(f"{path}_att")


def _given(features: Features) -> Features:
    return features


def _declared_names(captions: PathLike, image_column: str | None, caption_column: str | None) -> dict[str, str]:
    from featshard.captioner.data import read_caption_file

    file = read_caption_file(captions, image_column=image_column, caption_column=caption_column)
    return {number: as_path(image)[1:] for number, image in file.declared_ids().items()}
