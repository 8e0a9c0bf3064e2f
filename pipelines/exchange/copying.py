"""The copy job: stores in, one store out, and no model is run."""

import os
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from featshard.extract.settings import ModelSettings
from featshard.pipelines.exchange.copy_commands import commands_for
from featshard.pipelines.exchange.mixing import refuse_other_networks
from featshard.pipelines.extraction import disk_space
from featshard.pipelines.extraction.scanning import check_name
from featshard.pipelines.paths import PathLike
from featshard.pipelines.reporting import Reporter
from featshard.store import DamagedStoreError, FeatshardError, FeatureStore
from featshard.store.backends.opening import open_storage
from featshard.store.errors import ConflictError
from featshard.store.layout.manifest import Manifest
from featshard.store.name_lists import read_name_list
from featshard.store.reader import ImageName
from featshard.store.snapshot import Failure, Snapshot, snapshot_if_any
from featshard.store.upkeep.copy.clashes import Clash
from featshard.store.upkeep.copy.job import Copying, has_strays
from featshard.store.upkeep.copy.plan import Plan
from featshard.store.upkeep.copy.shares import Share, check_groups, chosen_versions
from featshard.store.upkeep.copy.subsets import named_positions
from featshard.store.upkeep.vacuum import vacuum
from featshard.store.writer import open_writer


@dataclass(frozen=True)
class CopyReport:
    images: int  # in the store afterwards
    new: int  # ids that it lacked
    replaced: int  # ids that have another picture now
    groups: list[str]
    bytes: int  # of the shards that were written
    failed: int
    seconds: float
    failures: list[Failure]  # the list's names that no source has


def copy(
    sources: PathLike | FeatureStore | Sequence[PathLike | FeatureStore],
    store: PathLike,
    *,
    from_list: PathLike | None = None,
    images: Iterable[ImageName] | None = None,
    features: str | Sequence[str] | None = None,
    feature_set: str | None = None,
    name: str | None = None,
    replace: bool = False,
    reporter: Reporter | None = None,
) -> CopyReport:
    """Add to `store` what it lacks of `sources`. The arguments are the options of `featshard copy`, with `feature_set`
    for --set, and `images` for a list that is not in a file. A clash raises before anything is written."""
    started, reporter = time.monotonic(), reporter or Reporter()
    check_name(name)
    ModelSettings(feature_set=feature_set)  # checks its name
    if isinstance(features, str):
        features = [each.strip() for each in features.split(",") if each.strip()]
    if features is not None and not features:
        raise FeatshardError("--features is empty. Name some groups, or leave it out to copy all of them.")
    names = [images] if isinstance(images, str | int) else None if images is None else images
    names = names if from_list is None else [*(names or ()), *read_name_list(from_list)]
    listed = None if names is None else list(map(str, names))
    request = _Request(
        listed, None if from_list is None else os.fspath(from_list), features, feature_set, name, replace
    )
    origins = _Sources([sources] if isinstance(sources, str | os.PathLike | FeatureStore) else sources, store, request)
    if snapshot_if_any(store) is None:  # so that a clash leaves no empty store behind
        origins.patiently(partial(origins.plan, Snapshot(store, Manifest())))
    with open_writer(store, create=True) as writer:
        job = Copying(writer, reporter.progress)

        def attempt() -> Plan:
            plan = origins.plan(writer.snapshot())
            if not disk_space.has_room(store, plan.bytes):
                raise disk_space.no_room(store, plan.bytes)
            job.run(plan)
            return plan

        groups = dict.fromkeys(group for share in origins.patiently(attempt).shares for group in share.current)
        result = writer.snapshot()
        count, needs_vacuum = len(result.catalog), has_strays(result)
    if needs_vacuum:
        vacuum(store)
    if features and not feature_set and (extra := [x for x in groups if not {x, x.partition(".")[0]} & {*features}]):
        reporter.message(f"The concepts are made from {' and '.join(extra)}, which came along.")
    failures, seconds = origins.failures, time.monotonic() - started
    return CopyReport(count, job.new, job.replaced, list(groups), job.bytes, len(failures), seconds, failures)


@dataclass(frozen=True)
class _Request:
    names: Sequence[str] | None
    from_list: str | None
    features: Sequence[str] | None
    feature_set: str | None
    name: str | None
    replace: bool


class _Sources:
    """Each is read as one manifest describes it, so its writers need not wait."""

    def __init__(self, sources: Sequence[PathLike | FeatureStore], store: PathLike, request: _Request) -> None:
        if not sources:
            raise FeatshardError("Give at least one store to copy.")
        self._snapshots = [FeatureStore.of(each).snapshot for each in sources]
        places = {os.path.realpath(each.location) for each in self._snapshots}
        if os.path.realpath(open_storage(store).location) in places:
            raise FeatshardError(f"{store} is the output, so leave it out of the sources. It keeps what it has.")
        self._store, self._request, self._shares = os.fspath(store), request, list[Share]()
        self.failures: list[Failure] = []

    def patiently[T](self, work: Callable[[], T]) -> T:
        """Run `work`, and again on the sources' present state if a writer has taken a file from under it."""
        while True:
            try:
                return work()
            except DamagedStoreError:
                newer = [each.newer() for each in self._snapshots]
                if not any(newer):
                    raise
                self._snapshots, self._shares = [x or old for x, old in zip(newer, self._snapshots, strict=True)], []

    def plan(self, target: Snapshot) -> Plan:
        self._shares = self._shares or self._chosen()
        try:
            plan = Plan.of(self._shares, target, replace=self._request.replace)
            refuse_other_networks([plan.own, *plan.shares])
        except Clash as clash:
            raise ConflictError(f"{clash}{self._way_round(clash)}") from None
        return plan

    def _way_round(self, clash: Clash) -> str:
        request = self._request
        if request.names is not None and request.from_list is None:  # no command has such a list
            return ""
        given = {
            "--from-list": request.from_list,
            "--features": ",".join(request.features) if request.features else None,
            "--set": request.feature_set,
            "--name": request.name,
            "--replace": "" if request.replace else None,
        }
        sources = [share.snapshot.location for share in self._shares]
        return "\n  ".join(["\nTo keep both, run:", *commands_for(clash, sources, self._store, given)])

    def _chosen(self) -> list[Share]:
        request, snapshots = self._request, [each.for_whole_files() for each in self._snapshots]
        check_groups([each.manifest for each in snapshots], request.features or ())
        if request.names is None:
            positions = [np.arange(len(each.catalog)) for each in snapshots]
        else:
            positions, self.failures = named_positions(snapshots, request.names, request.from_list or "images")
        prefix, is_whole = f"{request.name}/" if request.name else "", request.names is None
        return [
            Share(each, at, chosen_versions(each, request.features, request.feature_set), prefix, is_whole)
            for each, at in zip(snapshots, positions, strict=True)
            if is_whole or len(at)
        ]
