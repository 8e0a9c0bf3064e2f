"""The job that stores the user's own arrays as a group, under the store's ids."""

import operator
import os
import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from featshard.pipelines.exchange.own_layout import OWN, as_arrays, check_group_name, conformed, own_version
from featshard.pipelines.paths import PathLike
from featshard.pipelines.reporting import Reporter
from featshard.store.errors import ConflictError, DamagedStoreError, NotFoundError
from featshard.store.formats.rows import RowError
from featshard.store.layout import records
from featshard.store.layout.shards import ShardWriter
from featshard.store.layout.versions import Version
from featshard.store.snapshot import Failure
from featshard.store.writer import StoreWriter, open_writer

ROWS_SAMPLED = 200
BYTES_SAMPLED = 64 << 20
SHARD_BYTES = 256 << 20
SHARD_IMAGES = 100_000
SHARD_SECONDS = 120  # the rows may come from a slow model, whose work a kill should not lose

OwnRow = tuple[PathLike | int, Mapping[str, Any]]


@dataclass
class AddReport:
    added: int = 0
    replaced: int = 0
    cached: int = 0  # stored already, or repeated in the rows
    failed: int = 0
    seconds: float = 0
    failures: list[Failure] = field(default_factory=list)


def add_features(
    store: PathLike,
    group: str,
    rows: Iterable[OwnRow] | Mapping[Any, Mapping[str, Any]],
    *,
    replace: bool = False,
    variable: Collection[str] | None = None,
    reporter: Reporter | None = None,
) -> AddReport:
    """Store `rows`, pairs of an image's name and {field: array}, as `group`. The same call resumes.

    A row that cannot be stored is listed in the report, and the others are kept. Values that differ from the stored
    ones need `replace`. `variable` names the fields whose first size varies, where the first rows do not show it.
    """
    started, reporter = time.monotonic(), reporter or Reporter()
    check_group_name(group)
    remaining = enumerate(rows.items() if isinstance(rows, Mapping) else rows, 1)
    with open_writer(store) as writer:
        job = _Addition(writer, group, replace, [variable] if isinstance(variable, str) else variable)
        while True:
            try:
                number, row = next(remaining)
            except StopIteration:
                break
            except BaseException:  # in the caller's code: what it has computed is kept
                job.publish()
                raise
            job.take(row, f"row {number}")
            reporter.count("Adding", number)
        job.publish()
    job.report.failed, job.report.seconds = len(job.report.failures), time.monotonic() - started
    return job.report


class _Row(NamedTuple):
    place: str
    position: int
    arrays: records.Arrays


class _Addition:
    def __init__(self, writer: StoreWriter, group: str, replace: bool, variable: Collection[str] | None) -> None:
        self.report = AddReport()
        self._writer, self._snapshot, self._catalog = writer, writer.at_opening, writer.at_opening.catalog
        self._group, self._replace, self._variable = group, replace, variable
        self._samples: list[_Row] = []  # they wait until the version is known
        self._version: Version | None = None
        self._shard: ShardWriter | None = None
        self._seen: dict[bytes, tuple[int, bytes]] = {}  # by key: the first row's image and checksum
        self._published_at = time.monotonic()

    def take(self, pair: Any, place: str) -> None:
        name = place
        try:
            name, values = _named(pair)
            row = _Row(place, self._catalog.resolve(name), as_arrays(values))
        except (RowError, NotFoundError) as error:
            self.report.failures.append(Failure(str(name), place, str(error)))
            return
        if self._version:
            self._add(row, self._version)
        else:
            self._samples.append(row)
            size = sum(array.nbytes for each in self._samples for array in each.arrays.values())
            if len(self._samples) >= ROWS_SAMPLED or size >= BYTES_SAMPLED:
                self._add_samples()
        is_full = self._shard and (self._shard.size >= SHARD_BYTES or len(self._shard) >= SHARD_IMAGES)
        if is_full or time.monotonic() - self._published_at >= SHARD_SECONDS:
            self.publish()

    def publish(self) -> None:
        if self._samples:
            self._add_samples()
        if self._shard:
            self._writer.publish([self._shard.seal()])
        self._shard, self._published_at = None, time.monotonic()

    def _add_samples(self) -> None:
        samples, self._samples = self._samples, []
        self._version = self._version_for([each.arrays for each in samples])
        self._writer.declare(self._version)
        for row in samples:
            self._add(row, self._version)

    def _version_for(self, samples: list[records.Arrays]) -> Version:
        manifest = self._writer.manifest
        if self._group not in manifest.current:
            return own_version(self._group, samples, self._variable)
        version = manifest.series[manifest.current[self._group]].version
        if OWN not in version.recipe:
            raise ConflictError(
                f"The {self._group} in {self._writer.location} are not from add_features. Give another name."
            )
        names = {each.name for each in version.fields}
        varying = {each.name for each in version.fields if each.is_variable}
        if all(each.keys() != names for each in samples) or not varying.issuperset(self._variable or ()):
            stored = ", ".join(f"{name} ({layout})" for name, layout in version.recipe[OWN].items())
            raise ConflictError(
                f"The group {self._group} in {self._writer.location} has other fields than these rows: {stored}. Give "
                f"another group's name, or erase it with `featshard vacuum --drop-version {version.id}`."
            )
        return version

    def _add(self, row: _Row, version: Version) -> None:
        keys = self._catalog.keys(version, [row.position])
        try:
            record = records.encode(keys[0].tobytes(), version.fields, conformed(row.arrays, version.fields))
            if self._is_repeated(record, row.position):
                self.report.cached += 1
                return
            stored = self._stored(version, keys)
            if stored not in (None, record.data) and not self._replace:
                raise RowError("the store has other values for it, or for a copy of it; replace=True takes these")
        except RowError as error:
            self.report.failures.append(Failure(self._catalog.id(row.position), row.place, str(error)))
            return
        self._seen[record.key] = row.position, record.data[: records.CHECKSUM_SIZE]
        if stored == record.data:
            self.report.cached += 1
            return
        self._shard = self._shard or ShardWriter(self._writer.scratch, version, device="given", precision="float32")
        self._shard.add(record)
        self.report.added += stored is None
        self.report.replaced += stored is not None

    def _is_repeated(self, record: records.Record, position: int) -> bool:
        if record.key not in self._seen:
            return False
        first, checksum = self._seen[record.key]
        if record.data.startswith(checksum):
            return True
        if first == position:
            raise RowError("an earlier row gave it other values, which are kept")
        raise RowError(f"it is a copy of {self._catalog.id(first)}, and shares that image's values, which differ")

    def _stored(self, version: Version, keys: Any) -> bytes | None:
        if version.id not in self._snapshot.manifest.series:
            return None
        locations = self._snapshot.locations(version.id)
        if (place := locations.find(keys)[0]) < 0:
            return None
        try:
            return self._snapshot.read(version.id, locations.entries[place].item()).data
        except DamagedStoreError:
            return None  # only the caller can make it again


def _named(pair: Any) -> tuple[Any, Any]:
    try:
        name, values = pair
        return os.fspath(name) if isinstance(name, str | os.PathLike) else operator.index(name), values
    except (TypeError, ValueError):
        raise RowError("it is not a pair of an image's name and its arrays") from None
