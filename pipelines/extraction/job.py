"""The extract job: image files in, published shards out."""

import dataclasses
import os
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, nullcontext
from pathlib import Path

from featshard.compute.resources import Device, Precision, Resources
from featshard.extract.images import is_image_file
from featshard.extract.naming.words import Words, read_words
from featshard.extract.recipe import Existing, Recipe, make_recipe
from featshard.extract.settings import ModelSettings, Selection
from featshard.pipelines.execution.executor import RAY_FROM_IMAGES, execute
from featshard.pipelines.execution.scheduler import MOST_ITEMS
from featshard.pipelines.extraction import disk_space
from featshard.pipelines.extraction.collector import collector_paused
from featshard.pipelines.extraction.deleted import absent_images
from featshard.pipelines.extraction.given_boxes import BoxSource, GivenBoxes, boxes_digest
from featshard.pipelines.extraction.identity import Input, identify
from featshard.pipelines.extraction.leftovers import is_obsolete, removed_if_left_empty
from featshard.pipelines.extraction.listed import only_listed
from featshard.pipelines.extraction.moves import follow_displaced, join_vanished
from featshard.pipelines.extraction.planning import Cache, Plan, WorkItem
from featshard.pipelines.extraction.removing import carry_out
from featshard.pipelines.extraction.scanning import FoundFile, check_sources, printable, scan
from featshard.pipelines.extraction.shard_job import ShardJob, ShardOutput
from featshard.pipelines.paths import PathLike, user_path, user_paths
from featshard.pipelines.reporting import Reporter, format_bytes
from featshard.store.errors import ConflictError, FeatshardError
from featshard.store.layout.manifest import Source
from featshard.store.layout.shards import SealedShard
from featshard.store.presence import is_file
from featshard.store.snapshot import Failure, snapshot_if_any
from featshard.store.upkeep.removal import Removal
from featshard.store.writer import StoreWriter, open_writer

SAMPLES_PER_SOURCE = 3
PUBLISH_SECONDS = 30


@dataclasses.dataclass(frozen=True)
class ExtractionReport:
    extracted: int
    cached: int  # stored already, under this name or another
    failed: int
    seconds: float
    failures: list[Failure]
    new: int = 0  # of those extracted or cached, how many have an id that the store lacked
    replaced: int = 0  # and how many took the place of another picture under their id
    moved: int = 0  # images that have another id now, since their files were moved or renamed
    deleted: list[str] = dataclasses.field(default_factory=list)  # the ids of images whose files have been deleted
    pruned: int = 0  # how many of those were removed
    out_of_reach: list[str] = dataclasses.field(default_factory=list)  # of those that lay in `lost_folders`
    lost_folders: list[str] = dataclasses.field(default_factory=list)  # missing, unreadable or without images
    never_seen: list[str] = dataclasses.field(default_factory=list)  # they came by `copy`, without their files


def extract(
    sources: PathLike | Sequence[PathLike],
    store: PathLike,
    *,
    preset: str | None = None,
    feature_set: str | None = None,
    features: Sequence[str] | None = None,
    detector: str | None = None,
    detector_weights: PathLike | None = None,
    detector_size: tuple[int, int] | None = None,
    selection: Selection | None = None,
    boxes: BoxSource | None = None,
    ignore_folders: bool = False,
    backbone: str | None = None,
    backbone_weights: PathLike | None = None,
    objects: Words | None = None,
    attributes: Words | None = None,
    workers: int | None = None,
    address: str | None = None,
    device: Device = "auto",
    precision: Precision = "auto",
    name: str | None = None,
    replace: bool = False,
    recompute: bool = False,
    from_list: PathLike | None = None,
    prune: bool = False,
    reporter: Reporter | None = None,
) -> ExtractionReport:
    """Add the features of every image under `sources` to `store`, computing only what it lacks.

    The arguments are the options of `featshard extract`, with `feature_set` for --set. An image that
    cannot be read is listed in the report; anything that stops the whole job raises `FeatshardError`
    and keeps the finished work.
    """
    started, reporter = time.monotonic(), reporter or Reporter()
    if prune and from_list is not None:
        raise FeatshardError("--prune compares the store with whole folders, so it cannot go with --from-list.")
    paths, resources = user_paths(sources), Resources(device, precision, workers, address)
    if prune and paths and all(is_file(path) for path in paths):
        raise FeatshardError("--prune compares the store with whole folders, so give it a folder and not only files.")
    settings = ModelSettings(
        preset=preset,
        feature_set=feature_set,
        features=None if features is None else tuple(features.split(",") if isinstance(features, str) else features),
        detector=detector,
        detector_weights=None if detector_weights is None else user_path(detector_weights),
        detector_size=detector_size,
        selection=selection,
        given_boxes=boxes is not None,
        backbone=backbone,
        backbone_weights=None if backbone_weights is None else user_path(backbone_weights),
        objects=None if objects is None else read_words(objects, "objects"),
        attributes=None if attributes is None else read_words(attributes, "attributes"),
    )
    files, given_boxes = find_images(paths, name), None if boxes is None else GivenBoxes(boxes, ignore_folders)
    files, unlisted = (files, []) if from_list is None else only_listed(files, from_list, ignore_folders)
    stored = snapshot_if_any(store)
    existing = Existing.in_store(stored) if stored else Existing()
    recipe = make_recipe(settings, existing)
    if stored and (added := [group for group in recipe.versions if group not in stored.manifest.current]):
        reporter.message(f"Adding new groups to the store: {', '.join(added)}.")
    for version in existing.versions if features is None and feature_set is None else ():
        if version.group not in recipe.versions:
            reporter.message(f"New images get no {version.group}. That group was made {existing.obstacle(version)}.")
    with nullcontext() if stored else removed_if_left_empty(store):
        whole = paths if from_list is None else []
        options = {"replace": replace, "recompute": recompute, "prune": prune}
        report = extract_by_recipe(recipe, whole, files, store, resources, reporter, given_boxes, name, **options)
    failures = report.failures + unlisted
    return dataclasses.replace(report, failed=len(failures), failures=failures, seconds=time.monotonic() - started)


def find_images(paths: Sequence[Path], name: str | None) -> list[FoundFile]:
    check_sources(paths, name)
    with collector_paused():
        files = list(scan(paths, name))
    if not any(file.error or is_image_file(file.path) for file in files):
        raise FeatshardError(f"There are no images in {printable(', '.join(map(str, paths)))}.")
    return files


def extract_by_recipe(
    recipe: Recipe,
    paths: Sequence[Path],
    files: Sequence[FoundFile],
    store: PathLike,
    resources: Resources,
    reporter: Reporter,
    given_boxes: GivenBoxes | None = None,
    name: str | None = None,
    *,
    replace: bool = False,
    recompute: bool = False,
    prune: bool = False,
) -> ExtractionReport:
    """`files` has all that were found under `paths`."""
    started = time.monotonic()
    with open_writer(store, create=True) as writer:
        for version in recipe.versions.values():
            writer.declare(version)
        inputs = identify(files, writer.at_opening, replace=replace)
        if given_boxes:
            inputs = _with_boxes(inputs, given_boxes)
            _keep_boxes_of_other_sets(inputs, recipe, Existing.in_store(writer.at_opening))
        cache = Cache(
            writer.at_opening, recipe.versions, float32_only=resources.precision == "float32", recompute=recompute
        )
        displaced = follow_displaced(inputs, writer, reporter)
        with closing(Plan(inputs, writer.at_opening, recipe.versions, cache)) as plan:
            run = _Extraction(writer, recipe, plan, reporter)
            run.forget_failures(inputs, paths)
            if run.look_ahead():
                needed = recipe.only(plan.records_to_make())
                run.compute(
                    ShardJob(needed, resources.device, resources.precision, writer.scratch, _samples(inputs)), resources
                )
            run.publish()
        found = {each.id: each.file.source for each in inputs}
        vanished = join_vanished(writer, found, {failure.id for failure in plan.failures}, plan.new | plan.replaced)
        absent = absent_images(writer.catalog(), writer.manifest.sources, paths, name, found)
        if prune and absent.deleted:
            snapshot = writer.snapshot()
            carry_out(Removal(snapshot, set(map(snapshot.catalog.resolve, absent.deleted))), writer, reporter)
    return ExtractionReport(
        extracted=plan.extracted,
        cached=plan.cached,
        failed=len(plan.failures),
        seconds=time.monotonic() - started,
        failures=plan.failures,
        new=len(plan.new.difference(vanished.values())),
        replaced=len(plan.replaced.difference(vanished.values())),
        moved=len(displaced) + len(vanished),
        pruned=len(absent.deleted) if prune else 0,
        **absent._asdict(),
    )


class _Extraction:
    """Joins the plan, the workers and the store. It is the scheduler's ledger."""

    def __init__(self, writer: StoreWriter, recipe: Recipe, plan: Plan, reporter: Reporter) -> None:
        self._writer, self._recipe, self._plan, self._reporter = writer, recipe, plan, reporter
        self._killers: set[str] = set()
        self._published_at = time.monotonic()

    def forget_failures(self, inputs: Sequence[Input], sources: Sequence[Path]) -> None:
        """Those under these sources are about to be tried again."""
        if failures := self._writer.at_opening.failures():
            ids = {each.id for each in inputs}
            folders = tuple(os.path.join(printable(os.path.realpath(source)), "") for source in sources)
            kept = [each for each in failures if each.id not in ids and not f"{each.path}/".startswith(folders)]
            self._killers = {each.path for each in set(failures).difference(kept) if each.killed_worker}
            self._writer.replace_failures(each for each in kept if not is_obsolete(each, self._writer.at_opening))

    def look_ahead(self) -> bool:
        """Read enough files to know whether there is work, and whether it fits the disk."""
        while len(self._plan.ready) < MOST_ITEMS and self._read_more():
            pass
        if not self._plan.ready:
            return False
        least, most = self._check_room()
        size = format_bytes(most) if least == most else f"{format_bytes(least)} to {format_bytes(most)}"
        bound = "" if self._plan.is_fully_read else "up to "
        self._reporter.message(
            f"Images to extract: {bound}{self.remaining():,} of {self._plan.total:,}. Expected size: {size}."
        )
        return True

    def compute(self, job: ShardJob, resources: Resources) -> None:
        self.publish()
        # A job that died without cleaning up may have met an image that kills whoever decodes it.
        risky = bool(self._killers) or self._writer.last_writer_was_killed
        before, total = self._plan.settled, self._plan.total
        execute(
            job,
            self,
            self._writer.scratch,
            self._reporter,
            lambda in_hand: self._reporter.progress(
                "Extracting", self._plan.settled + in_hand - before, total - before
            ),
            resources,
            worth_ray=risky or self.remaining() >= RAY_FROM_IMAGES,
        )

    def publish(self, shards: Sequence[SealedShard] = ()) -> None:
        entries, failures = self._plan.take_news()
        self._writer.publish(
            shards, entries, [each for each in failures if not is_obsolete(each, self._writer.at_opening)]
        )
        self._published_at = time.monotonic()

    def items(self) -> Iterator[WorkItem]:
        return self._plan.work()

    def remaining(self) -> int:
        return max(self._plan.records_to_make().values(), default=0)

    def killed_a_worker_before(self, item: WorkItem) -> bool:
        return printable(item.path) in self._killers

    def record(self, items: list[WorkItem], output: ShardOutput) -> None:
        for item, outcome in zip(items, output.outcomes, strict=True):
            if isinstance(outcome, str):
                self._plan.fail(item, outcome)
            else:
                self._plan.succeed(item, outcome)
        self.publish(output.shards)
        self._check_room()

    def record_killer(self, item: WorkItem, reason: str) -> None:
        self._plan.fail(item, reason, killed_worker=True)
        self.publish()

    def _read_more(self) -> bool:
        if time.monotonic() - self._published_at > PUBLISH_SECONDS:
            self.publish()
        self._reporter.progress("Reading files", self._plan.settled + len(self._plan.ready), self._plan.total)
        return self._plan.read_more()

    def _check_room(self) -> tuple[int, int]:
        while True:
            records = self._plan.records_to_make()
            least, most = disk_space.expected_bytes(self._writer.manifest, self._recipe.versions, records)
            if disk_space.has_room(self._writer.location, least):
                return least, most
            if not self._read_more():  # unread files may turn out to be copies, which need no room
                self.publish()
                raise disk_space.no_room(self._writer.location, least)


def _with_boxes(inputs: Sequence[Input], given: GivenBoxes) -> list[Input]:
    by_id = given.for_images([each.id for each in inputs])
    return [
        each._replace(boxes=by_id[each.id])
        if each.id in by_id
        else each._replace(file=each.file._replace(error=each.file.error or "--boxes does not list it"))
        for each in inputs
    ]


def _keep_boxes_of_other_sets(inputs: Sequence[Input], recipe: Recipe, existing: Existing) -> None:
    """A store has one list of given boxes for each image, so another list would cut those sets off."""
    ours = {each.feature_set for each in recipe.versions.values() if each.keyed_by_boxes}
    if other := next((x for x in existing.versions if x.keyed_by_boxes and x.feature_set not in ours), None):
        for each in inputs:
            if each.stored and each.boxes is not None and each.stored.boxes_digest not in (0, boxes_digest(each.boxes)):
                raise ConflictError(
                    f"{each.id} has {other.group} at other boxes, and all sets of a store share an image's boxes. "
                    "Give the same boxes, or a new store."
                )


def _samples(inputs: Sequence[Input]) -> list[list[str]]:
    by_source: dict[Source, list[str]] = defaultdict(list)
    for each in inputs:
        paths = by_source[each.file.source]
        if len(paths) < SAMPLES_PER_SOURCE and os.access(each.file.path, os.R_OK):
            paths.append(each.file.path)
    return [paths for paths in by_source.values() if paths]
