"""What a store holds, from its manifest and index alone."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from featshard.store.backends.opening import Location
from featshard.store.layout.manifest import Source
from featshard.store.reader import FeatureStore
from featshard.store.snapshot import Failure, Snapshot, on_latest


@dataclass(frozen=True)
class VersionSummary:
    version: str
    images: int
    shards: int
    bytes: int
    fields: dict[str, str]
    records_by_precision: dict[str, int]  # such as "cpu bfloat16"
    models: dict[str, str]
    recipe: dict[str, Any]


@dataclass(frozen=True)
class StoreSummary:
    path: str
    format: int
    images: int
    bytes: int
    sources: tuple[Source, ...]
    groups: dict[str, VersionSummary]  # the current version of each
    other_versions: list[VersionSummary]
    failures: list[Failure]


def summarise(store: Location | FeatureStore) -> StoreSummary:
    return on_latest(FeatureStore.of(store).snapshot, _summarise)


def _summarise(snapshot: Snapshot) -> StoreSummary:
    manifest = snapshot.manifest
    versions = {version_id: _summarise_version(snapshot, version_id) for version_id in manifest.series}
    return StoreSummary(
        path=snapshot.location,
        format=manifest.format,
        images=len(snapshot.catalog),
        bytes=sum(version.bytes for version in versions.values()),
        sources=snapshot.catalog.sources(),
        groups={group: versions.pop(version_id) for group, version_id in manifest.current.items()},
        other_versions=list(versions.values()),
        failures=snapshot.failures(),
    )


def _summarise_version(snapshot: Snapshot, version_id: str) -> VersionSummary:
    series = snapshot.manifest.series[version_id]
    records: Counter[str] = Counter()
    for shard in series.shards.values():
        records[f"{shard.device} {shard.precision}"] += shard.records
    return VersionSummary(
        version=version_id,
        images=snapshot.locations(version_id).count(snapshot.catalog.keys(series.version)),
        shards=len(series.shards),
        bytes=sum(shard.size for shard in series.shards.values()),
        fields={field.name: f"{field.describe_shape()} {field.dtype}" for field in series.version.fields},
        records_by_precision=dict(records),
        models=series.version.models,
        recipe=series.version.recipe,
    )
