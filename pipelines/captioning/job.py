"""The caption job: a store, a folder or one image in; a file of captions out."""

import hashlib
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from featshard.captioner.caption_files import Caption, check_format, encoded
from featshard.captioner.data import SPLITS, Split
from featshard.captioner.run_folder import Run
from featshard.captioner.search_settings import SearchSettings
from featshard.compute.resources import Device, Precision, Resources
from featshard.extract.weights import file_sha256
from featshard.pipelines.captioning.journal import CaptionJournal
from featshard.pipelines.captioning.picture_files import check_sheet, picture_files
from featshard.pipelines.captioning.sources import extract_for_runs, images_to_caption
from featshard.pipelines.captioning.worker import CaptionJob
from featshard.pipelines.execution.executor import execute
from featshard.pipelines.extraction.scanning import check_sources
from featshard.pipelines.paths import PathLike, moved_weights, user_path, user_paths, work_folder_beside
from featshard.pipelines.reporting import Reporter
from featshard.pipelines.viewing.photo_files import changed_photographs
from featshard.store import FeatshardError, FeatureStore
from featshard.store.backends.opening import is_url
from featshard.store.errors import check_choice
from featshard.store.layout.manifest import INDEX, is_store
from featshard.store.outputs import Output
from featshard.store.snapshot import Failure

RAY_FROM_IMAGES = 50_000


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
    members = _open_ensemble(user_paths(runs))
    rivals = [Run.open(user_path(each)) for each in beside]
    every_run, origin = [*members, *rivals], _store_or_photographs(source)
    if output is not None:
        check_format(Path(output), search.n_best)
    if (rivals and not sheet) or (split and images):
        raise FeatshardError("--beside needs --sheet, and --split cannot go with --image.")
    target = None if output is None else Output(output, overwrite=overwrite)
    if sheet:
        check_sheet(sheet, overwrite=overwrite)
    with work_folder_beside(target.path) if target else tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        failures: list[Failure] = []
        if isinstance(origin, FeatureStore):
            store, available = origin, list(origin.ids())
        else:
            moved = moved_weights(detector_weights, backbone_weights)
            extracted, available, failures = extract_for_runs(every_run, origin, work, moved, resources, reporter)
            store = FeatureStore.open(extracted)
        ids = images_to_caption(every_run, store, available, split, images, ignore_folders) if available else []
        if store is origin:
            failures = changed_photographs(store, ids)
            stale = {failure.id for failure in failures}
            ids = [image for image in ids if image not in stale]
        pictures = picture_files(store, ids, attention, sheet, overwrite=overwrite)
        job = CaptionJob(members, store, search, resources, len(ids))
        journal = CaptionJournal(work / f"{_fingerprint(job) if target else 'unresumable'}.jsonl", store, ids)
        if total := journal.remaining():
            execute(
                job,
                journal,
                work,
                reporter,
                lambda in_hand: reporter.progress("Captioning", total - journal.remaining() + in_hand, total),
                resources,
                worth_ray=total >= RAY_FROM_IMAGES,
            )
        if target:
            target.write(encoded(journal.captions(), target.path.suffix, search.n_best))
        if pictures and len(journal.failures) < len(ids):
            from featshard.pipelines.captioning.figures import draw_pictures

            draw_pictures(job, list(journal.captions()), rivals, pictures)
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
    return is_store(folder) and (folder / INDEX).is_dir()


def _open_ensemble(folders: Sequence[Path]) -> list[Run]:
    runs = [Run.open(folder) for folder in folders]
    for run in runs:
        run.weights()
        if run.description.words != runs[0].description.words:
            raise FeatshardError(
                f"{run.folder} and {runs[0].folder} have different vocabularies, so they make no ensemble."
            )
    return runs


def _fingerprint(job: CaptionJob) -> str:
    weights = [file_sha256(run.weights()) for run in job.runs]
    return hashlib.sha256(msgspec.json.encode([weights, job.settings, job.resources.precision])).hexdigest()[:16]
