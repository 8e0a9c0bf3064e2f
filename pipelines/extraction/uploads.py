"""Turns uploaded files into stored images.

Their features go to a small private store first, the inbox, and from there into the real one as soon as no
other job is writing to it. So an upload is answered, and is safe, even during a long extraction.
"""

import math
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from featshard.compute.resources import Device, Precision
from featshard.extract.concepts.recipe import ConceptRecipe
from featshard.extract.images import ImageError, suffix_of
from featshard.extract.recipe import Existing, recipe_of
from featshard.extract.settings import MovedWeights
from featshard.pipelines.execution.tasks import Task, Worker
from featshard.pipelines.extraction.kept_uploads import INBOX, SOURCE_NAME, work_folder
from featshard.pipelines.extraction.planning import WorkItem
from featshard.pipelines.extraction.scanning import printable
from featshard.pipelines.extraction.shard_job import ShardJob
from featshard.pipelines.reporting import Reporter
from featshard.store import FeatshardError, FeatureStore
from featshard.store.errors import StoreBusyError
from featshard.store.files import replace_durably
from featshard.store.layout.catalog import ImageEntry
from featshard.store.layout.manifest import Source, is_store
from featshard.store.locks import exclusively
from featshard.store.snapshot import Snapshot
from featshard.store.stamps import file_stamp
from featshard.store.upkeep.transfer import copy_images
from featshard.store.writer import StoreWriter, open_writer

READERS_SECONDS = 60  # how long an answer may still be reading the inbox


class Upload(NamedTuple):
    file: Path  # in the scratch folder
    content: bytes


class Stored(NamedTuple):
    store: FeatureStore
    id: str
    cached: bool


def already_stored(store: FeatureStore, content: bytes) -> Stored | None:
    snapshot = store.snapshot
    if (position := snapshot.catalog.position_of_content(content)) is None:
        return None
    lacking = [store.version(x) for x in snapshot.manifest.current.values() if snapshot.places(x, [position])[0] < 0]
    if any(each.kind == "concepts" or not Existing().obstacle(each) for each in lacking):
        return None
    return Stored(store, snapshot.catalog.id(position), cached=True)


@contextmanager
def open_uploads(
    root: Path, folder: Path, moved: MovedWeights, device: Device, precision: Precision
) -> Iterator["Uploads"]:
    """`folder` keeps the photographs."""
    manifest = Snapshot(root).manifest
    if manifest.is_mirror or not manifest.current:
        raise FeatshardError(f"{root} takes no uploads: it is {'a mirror' if manifest.is_mirror else 'empty'}.")
    work = work_folder(Path(os.path.realpath(folder)), manifest)
    work.mkdir(parents=True, exist_ok=True)
    with exclusively(work / "lock", f"Another service keeps its uploads in {folder}."):
        uploads = Uploads(root, work, moved, device, precision)
        try:
            yield uploads
        finally:
            uploads.flush()


class Uploads:
    """For one thread at a time."""

    def __init__(self, root: Path, work: Path, moved: MovedWeights, device: Device, precision: Precision) -> None:
        self.scratch, self._inbox, self._root = work / "scratch", work / INBOX, root
        self._folder, self._moved, self._runtime = work.parents[1], moved, (device, precision)
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir()
        self._inbox_read_at, self._is_flushed = -math.inf, False
        self._job, self._worker = self._load(Snapshot(root))
        self.flush()

    def add(self, batch: Sequence[Upload], store: FeatureStore) -> dict[bytes, Stored | ImageError]:
        """What became of each content. `store` is the real one as it stands."""
        if self._loaded_for != store.snapshot.manifest.current:
            self._job, self._worker = self._load(Snapshot(self._root))
        stores = [store, *([FeatureStore.open(self._inbox)] if is_store(self._inbox) else [])]
        files = {upload.content: upload.file for upload in batch}
        outcomes: dict[bytes, Stored | ImageError] = {
            content: found for each in stores[::-1] for content in files if (found := already_stored(each, content))
        }
        if new := {content: file for content, file in files.items() if content not in outcomes}:
            computed = self._compute(new)
            home = FeatureStore.open(self._root if self.flush() else self._inbox)
            outcomes |= {
                content: each if isinstance(each, ImageError) else Stored(home, each, cached=False)
                for content, each in computed.items()
            }
        if any(isinstance(each, Stored) and each.store.location == str(self._inbox) for each in outcomes.values()):
            self._inbox_read_at = time.monotonic()
        return outcomes

    def flush(self) -> bool:
        """Move the inbox into the store. False if another job is writing to it."""
        if not is_store(self._inbox):
            return True
        if not self._is_flushed:
            try:
                with open_writer(self._root, patience=0) as writer:
                    copy_images(Snapshot(self._inbox), writer)
                    _add_newer_concepts(Snapshot(self._inbox), writer)
            except StoreBusyError:
                return False
            self._is_flushed = True
        if time.monotonic() - self._inbox_read_at > READERS_SECONDS:
            shutil.rmtree(self._inbox.replace(self.scratch / "emptied"))  # moved first: never half there
        return True

    def _load(self, snapshot: Snapshot) -> tuple[ShardJob, Worker]:
        self._loaded_for = snapshot.manifest.current
        recipe = recipe_of(Existing.in_store(snapshot).extractable(), self._moved)
        job = ShardJob(recipe, *self._runtime, self.scratch, [])
        worker = job.worker(cores=None)
        worker.prepare()
        return job, worker

    def _compute(self, files: dict[bytes, Path]) -> dict[bytes, str | ImageError]:
        """Each content's id, or why it has none."""
        versions, source = self._job.recipe.versions, Source(SOURCE_NAME, printable(str(self._folder)))
        items = [WorkItem(str(file), content, tuple(versions)) for content, file in files.items()]
        task = Task.create(items, math.inf, self.scratch)
        output = self._worker.run(task).output
        task.discard()
        outcomes: dict[bytes, str | ImageError] = {}
        entries = []
        for (content, file), outcome in zip(files.items(), output.outcomes, strict=True):
            if isinstance(outcome, str):
                outcomes[content] = ImageError(outcome)
                continue
            path = self._folder / f"{content.hex()}{suffix_of(file)}"
            replace_durably(file, path)
            entries.append(ImageEntry(f"{SOURCE_NAME}/{path.name}", source, content, file_stamp(str(path)), *outcome))
            outcomes[content] = entries[-1].id
        if entries:
            self._is_flushed = False
            with open_writer(self._inbox, create=True) as writer:
                for version in versions.values():
                    writer.declare(version, beside_others=True)
                writer.publish(output.shards, entries)
                for version in versions.values():
                    if writer.manifest.current[version.group] != version.id:
                        writer.make_current(version.id)
        return outcomes


def _add_newer_concepts(inbox: Snapshot, writer: StoreWriter) -> None:
    """The job that the uploads waited for may have been `train-concepts`."""
    for group, version_id in writer.manifest.current.items():
        if version_id != inbox.manifest.current.get(group) and (
            recipe := ConceptRecipe.of_store(writer.snapshot(), group)
        ):
            from featshard.pipelines.concepts.writing import write_concepts

            write_concepts(writer, recipe, Reporter())
