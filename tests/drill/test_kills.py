"""Jobs die at random moments, and run out of disk, while a reader goes on. `make drill` is the long version."""

import os
import shutil
import signal
import time
from collections import Counter
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import numpy as np

from featshard.pipelines import export_features, extract, import_features
from featshard.store import FeatureStore
from featshard.store.upkeep.verify import verify
from tests.drill import jobs
from tests.support.photos import write_images
from tests.support.scenes import write_captions, write_store

KILLS = int(os.environ.get("DRILL_KILLS", 12))
SEED = int(os.environ.get("DRILL_SEED", 0))
SMALL_DISK = os.environ.get("DRILL_SMALL_DISK")  # a folder on a file system of about 200 MB, which the drill fills
STORES = ("extracted", "imported")
PHOTOS, ROWS = 3, 12  # added before each job
FIRST_ROWS = 27


class Drill:
    def __init__(self, home, turns):
        """`turns` is how often each job can be given new inputs."""
        self.home, self.random, self.published = home, np.random.default_rng(SEED), set()
        unbroken = home / "unbroken"
        extract(write_images(unbroken / "photos", PHOTOS * turns), unbroken / "extracted", **jobs.EXTRACTING)
        export_features(
            write_store(unbroken / "scenes", range(FIRST_ROWS + ROWS * turns)),
            unbroken / "rows.tsv",
            format="bottom-up",
        )
        import_features(unbroken / "rows.tsv", unbroken / "imported", format="bottom-up")
        captions = write_captions(home / "captions.json", range(18), range(18, FIRST_ROWS), [])
        captions.write_text(captions.read_text().replace("scene", "").replace(".jpg", ""))
        self._turns, self._given, self._turn = turns, Counter(), count()
        self.seconds = {job: self.finish(job) for job in jobs.JOBS}

    def give(self, job):
        """More inputs."""
        given = self._given[job] = min(self._turns, self._given[job] + 1)
        if job == "extract":
            write_images(self.home / "photos", PHOTOS, first=PHOTOS * (given - 1))
        if job == "import":
            rows = (self.home / "unbroken" / "rows.tsv").read_text().splitlines(keepends=True)
            (self.home / "rows.tsv").write_text("".join(rows[: FIRST_ROWS + ROWS * given]))

    def start(self, job, **options):
        began = jobs.PROCESSES.Event()
        process = jobs.PROCESSES.Process(
            target=jobs.run, args=(job, self.home, next(self._turn), began), kwargs=options
        )
        process.start()
        began.wait()
        return process

    def finish(self, job):
        self.give(job)
        process, started = self.start(job), time.monotonic()
        process.join()
        assert process.exitcode == 0
        return time.monotonic() - started

    def assert_nothing_is_lost(self):
        present = set()
        for name in STORES:
            assert not verify(self.home / name).damage
            store = FeatureStore.open(self.home / name)
            present |= {(version, image) for version in store.snapshot.manifest.series for image in store.ids(version)}
        assert self.published <= present
        self.published = present

    def assert_jobs_resume(self):
        for job in jobs.JOBS:
            self.finish(job)
        self.assert_nothing_is_lost()
        extracted, imported = (FeatureStore.open(self.home / name) for name in STORES)
        assert len(list(extracted.ids("grid"))) == PHOTOS * self._given["extract"]
        assert len(list(imported.ids("concepts"))) == FIRST_ROWS + ROWS * self._given["import"]

    @contextmanager
    def reader(self):
        stop, reads = jobs.PROCESSES.Event(), jobs.PROCESSES.Value("q")
        process = jobs.PROCESSES.Process(target=jobs.read, args=(self.home, stop, reads))
        process.start()
        try:
            yield
        finally:
            if process.is_alive():
                stop.set()
            process.join()
        assert (process.exitcode, reads.value > 0) == (0, True)
        print(f"The reader checked {reads.value:,} records.")


def test_kills(tmp_path):
    drill, kills = Drill(tmp_path, turns=2 + KILLS // 3), Counter(dict.fromkeys(jobs.JOBS, 0))
    with drill.reader():
        while kills.total() < KILLS:
            job = min(kills, key=lambda each: kills[each] + 2 * drill.random.random())
            drill.give(job)
            process, started = drill.start(job), time.monotonic()
            process.join(drill.random.uniform(0, drill.seconds[job]))
            process.kill()
            process.join()
            assert process.exitcode in (0, -signal.SIGKILL)
            kills[job] += process.exitcode != 0
            # Kills are to fall anywhere in a job, however long it has become.
            drill.seconds[job] = 1.1 * drill.seconds[job] if process.exitcode else time.monotonic() - started
            drill.assert_nothing_is_lost()
        drill.assert_jobs_resume()
    print(f"Kills: {dict(kills)}")


def test_a_full_disk(tmp_path):
    """Without a small disk to fill, a limit on the size of files makes the writes fail."""
    drill, failures = Drill(Path(SMALL_DISK, "drill") if SMALL_DISK else tmp_path, turns=2 + KILLS // 12), Counter()
    ballast = drill.home / "ballast"
    with drill.reader():
        for job in list(jobs.JOBS) * (1 + KILLS // 20):
            room = int(2 ** drill.random.uniform(9, 19 if KILLS > 20 else 13))
            drill.give(job)
            if SMALL_DISK:
                with ballast.open("wb") as file:
                    os.posix_fallocate(file.fileno(), 0, max(1, shutil.disk_usage(drill.home).free - room))
            process = drill.start(job, largest_file=None if SMALL_DISK else room)
            process.join()
            assert process.exitcode in (0, jobs.CLEAR_ERROR)
            failures[job] += process.exitcode != 0
            drill.assert_nothing_is_lost()
            ballast.unlink(missing_ok=True)
        drill.assert_jobs_resume()
    assert failures.total() >= 3
    print(f"Jobs stopped by the disk: {dict(failures)}")
