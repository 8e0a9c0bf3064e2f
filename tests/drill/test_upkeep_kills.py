"""`remove`, `copy` and the migration die at random moments. Each turn begins with the same stores."""

import os
import shutil
import signal
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from featshard.pipelines import copy, remove
from featshard.store import FeatureStore
from featshard.store.backends.folder import _FolderChanges
from featshard.store.layout.manifest import FORMAT
from featshard.store.upkeep.copy import job as copying
from featshard.store.upkeep.verify import verify
from tests.drill.jobs import PROCESSES
from tests.support.scenes import write_store
from tests.support.stores import add, assert_holds, marks_of, numbered, traces

KILLS = int(os.environ.get("DRILL_KILLS", 12)) // 4  # for each job
SEED = int(os.environ.get("DRILL_SEED", 0))
FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1" / "store"
PRIVATE = {f"private/{seed}.jpg": seed for seed in range(50, 54)}


class Removing:
    def prepare(self, home):
        add(home / "store", *(numbered(3 * at, 3 * at + 3) | dict([each]) for at, each in enumerate(PRIVATE.items())))

    def run(self, home):
        remove(home / "store", "private/")

    def check(self, home):
        store = FeatureStore.open(home / "store")
        assert set(store) in ({*numbered(0, 12)}, {*numbered(0, 12), *PRIVATE})
        assert_holds(store, {name: seed for name, seed in (numbered(0, 12) | PRIVATE).items() if name in store})
        return "before" if len(store) > 12 else "erasing" if store.snapshot.manifest.is_erasing else "after"

    def finish(self, home, turn):
        """By a rerun, or by whichever write comes next."""
        if (stage := self.check(home)) == "before" or (stage == "erasing" and turn % 2):
            self.run(home)
        else:
            add(home / "store")
        assert traces(home / "store", b"private", *(mark for seed in PRIVATE.values() for mark in marks_of(seed))) == []


class Copying:
    def prepare(self, home):
        add(home / "store", numbered(0, 3))
        add(home / "theirs", *(numbered(first, first + 3) for first in range(2, 14, 3)))

    def run(self, home):
        copying.SHARDS_AT_ONCE = 1
        copy(home / "theirs", home / "store")

    def check(self, home):
        store = FeatureStore.open(home / "store")
        assert len(store) in (3, 14)
        assert_holds(store, numbered(0, len(store)))
        return "after" if len(store) > 3 else "copying" if len(store.snapshot.manifest.shards()) > 2 else "before"

    def finish(self, home, turn):
        copy(home / "theirs", home / "store")


class Migrating:
    def prepare(self, home):
        shutil.copytree(FORMAT_1, home / "store")

    def run(self, home):
        write_store(home / "store", [100])

    def check(self, home):
        store, released = FeatureStore.open(home / "store"), FeatureStore.open(FORMAT_1)
        assert (store.snapshot.manifest.format, len(store) - len(released)) in ((1, 0), (FORMAT, 1))
        assert store.failures() == released.failures()
        for version in released.snapshot.manifest.series:
            np.testing.assert_equal(*(each.get_many(list(released), version) for each in (store, released)))
        return "before" if len(store) == len(released) else "after"

    def finish(self, home, turn):
        self.run(home)


def run(job, home, began):
    began.set()
    job.run(home)


@pytest.mark.parametrize("job", [Removing(), Copying(), Migrating()], ids=lambda job: type(job).__name__)
def test_kills(tmp_path, job):
    job.prepare(tmp_path / "first")
    random, stages, seconds = np.random.default_rng(SEED), Counter(), None
    while stages.total() < KILLS:
        home, began = shutil.copytree(tmp_path / "first", tmp_path / "turn"), PROCESSES.Event()
        process = PROCESSES.Process(target=run, args=(job, home, began))
        process.start()
        began.wait()
        started = time.monotonic()
        process.join(seconds and random.uniform(0, seconds))
        process.kill()
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
        seconds = 1.02 * seconds if process.exitcode else time.monotonic() - started
        stages[job.check(home)] += process.exitcode != 0
        assert not verify(home / "store").damage
        job.finish(home, stages.total())
        assert job.check(home) == "after"
        assert not verify(home / "store").damage
        shutil.rmtree(home)
    print(f"Kills in {type(job).__name__}: {dict(stages)}")


def migrate_and_die_after(home, last):
    def put(changes, name, draft, put=_FolderChanges.put):
        put(changes, name, draft)
        if name == last:
            os.kill(os.getpid(), signal.SIGKILL)

    with mock.patch.object(_FolderChanges, "put", put):
        Migrating().run(home)


@pytest.mark.parametrize(("last", "stage"), [("spare/manifest.json", "before"), ("manifest.json", "after")])
def test_a_kill_in_the_migrations_own_commit(tmp_path, last, stage):
    """It is too brief for the random ones to hit."""
    (job := Migrating()).prepare(tmp_path)
    (process := PROCESSES.Process(target=migrate_and_die_after, args=(tmp_path, last))).start()
    process.join()
    assert (process.exitcode, job.check(tmp_path)) == (-signal.SIGKILL, stage)
    assert not verify(add(tmp_path / "store")).damage
    assert job.check(tmp_path) == "after"
