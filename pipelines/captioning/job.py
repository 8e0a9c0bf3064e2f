"""The caption job: a store, a folder or one image in; a file of captions out."""

import hashlib
import os
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import msgspec

from featshard.captioner.caption_files import Caption, check_format, encoded
from featshard.captioner.data import SPLITS, Split
from featshard.captioner.run_folder import Run
from featshard.captioner.search_settings import SearchSettings
from featshard.compute.resources import Device, Precision, Resources
from featshard.extract.recipe import Recipe
from featshard.extract.weights import file_sha256
from featshard.pipelines.captioning.ensemble import open_runs
from featshard.pipelines.captioning.journal import CaptionJournal
from featshard.pipelines.captioning.photo_features import recipe_for
from featshard.pipelines.captioning.picture_files import check_sheet, picture_files
from featshard.pipelines.captioning.sources import Choice, choose_photographs, choose_stored
from featshard.pipelines.captioning.worker import CaptionJob
from featshard.pipelines.execution.executor import RAY_FROM_IMAGES, execute
from featshard.pipelines.extraction.scanning import check_sources
from featshard.pipelines.paths import PathLike, moved_weights, user_path, user_paths, work_folder_beside
from featshard.pipelines.reporting import Reporter
from featshard.store import FeatshardError, FeatureStore
from featshard.store.backends.opening import is_url
from featshard.store.errors import check_choice
from featshard.store.layout.manifest import INDEX, is_store
from featshard.store.outputs import Output
from featshard.store.presence import is_folder
from featshard.store.snapshot import Failure

RAY_FROM_STORED_IMAGES = 50_000
SAMPLES = 3


@dataclass(frozen=True)
class CaptionReport:
    captioned: int
    failed: int
    seconds: float
    failures: list[Failure]
    captions: list[Caption] = field(default_factory=list)  # only when they were not written to a file


def caption(
    runs: PathLike | Sequence[PathLike],
    source: PathLike | FeatureStore,
    output: PathLike | None = None,
    *,
    split: Split | None = None,
    ignore_folders: bool = False,
    images: Sequence[str] = (),
    search: SearchSettings | None = None,
    attention: PathLike | None = None,
    sheet: PathLike | None = None,
    beside: Sequence[PathLike] = (),
    overwrite: bool = False,
    detector_weights: PathLike | None = None,
    backbone_weights: PathLike | None = None,
    workers: int | None = None,
    address: str | None = None,
    device: Device = "auto",
    precision: Precision = "auto",
    reporter: Reporter | None = None,
) -> CaptionReport:
    """Caption the images of `source` with a run, or with several as an ensemble.

    The arguments are the options of `featshard caption`. With an `output`, the same call resumes.
    """
    started, reporter, search = time.monotonic(), reporter or Reporter(), search or SearchSettings()
    resources = Resources(device, precision, workers, address)
    check_choice("split", split or "test", SPLITS)
    members = open_runs(user_paths(runs))
    rivals = [Run.open(user_path(each)) for each in beside]
    every_run, origin = [*members, *rivals], _store_or_photographs(source)
    if output is not None:
        check_format(Path(output), search.n_best)
    if (rivals and not sheet) or (split and images):
        raise FeatshardError("--beside needs --sheet, and --split cannot go with --image.")
    choice = Choice(images, split, ignore_folders)
    target = None if output is None else Output(output, overwrite=overwrite)
    if sheet:
        check_sheet(sheet, overwrite=overwrite)
    with work_folder_beside(target.path) if target else tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        if isinstance(origin, FeatureStore):
            store, recipe = origin, Recipe()
            ids, item_of, failures = choose_stored(every_run, origin, choice)
        else:
            store, recipe = None, recipe_for(every_run, moved_weights(detector_weights, backbone_weights))
            ids, item_of, failures = choose_photographs(members[0], origin, choice)
        pictures = picture_files(store, ids, attention, sheet, overwrite=overwrite)
        readable = (path for image in ids if store is None and os.access(path := item_of(image).path, os.R_OK))
        job = CaptionJob(members, store, recipe, search, resources, len(ids), list(islice(readable, SAMPLES)))
        journal = CaptionJournal(work / f"{_fingerprint(job) if target else 'unresumable'}.jsonl", item_of, ids)
        # A job that died without cleaning up may have met a photograph that kills whoever decodes it.
        is_risky = store is None and any(work.glob("*.state"))
        if total := journal.remaining():
            execute(
                job,
                journal,
                work,
                reporter,
                lambda in_hand: reporter.progress("Captioning", total - journal.remaining() + in_hand, total),
                resources,
                worth_ray=is_risky or total >= (RAY_FROM_IMAGES if store is None else RAY_FROM_STORED_IMAGES),
            )
        if target:
            target.write(encoded(journal.captions(), target.path.suffix, search.n_best))
        if pictures and len(journal.failures) < len(ids):
            from featshard.pipelines.captioning.figures import draw_pictures

            drawn = list(journal.captions())
            draw_pictures(job, [item_of(each.image) for each in drawn], drawn, rivals, pictures)
        captions = [] if target else list(journal.captions())
    captioned, failures = len(ids) - len(journal.failures), failures + journal.failures
    return CaptionReport(captioned, len(failures), time.monotonic() - started, failures, captions)


def _store_or_photographs(source: PathLike | FeatureStore) -> FeatureStore | Path:
    if isinstance(source, FeatureStore) or is_url(source) or _has_features(user_path(source)):
        return FeatureStore.of(source)
    check_sources([user_path(source)], None)
    return user_path(source)


def _has_features(folder: Path) -> bool:
    """A folder of photographs may have a manifest.json of its own."""
    return is_store(folder) and is_folder(folder / INDEX)


def _fingerprint(job: CaptionJob) -> str:
    weights = [file_sha256(run.weights()) for run in job.runs]
    return hashlib.sha256(msgspec.json.encode([weights, job.settings, job.resources.precision])).hexdigest()[:16]
