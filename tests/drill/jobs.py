"""The drill's jobs and its reader, each in a process of its own. They publish far more often than usual, so that
many faults fall inside a publication."""

import multiprocessing
import resource
import sys

import numpy as np

from featshard.pipelines import extract, import_features, train_concepts
from featshard.pipelines.exchange import importing
from featshard.pipelines.execution import scheduler
from featshard.store import FeatshardError, FeatureStore
from featshard.store.upkeep.vacuum import vacuum

EXTRACTING = {"backbone": "resnet18.a1_in1k", "features": ["grid", "global"], "workers": 0, "precision": "float32"}
CLEAR_ERROR = 9
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload([__name__, "featshard.pipelines.extraction.shard_worker", "torch._dynamo"])
JOBS = {
    "extract": lambda home, _: extract(home / "photos", home / "extracted", **EXTRACTING),
    "import": lambda home, _: import_features(home / "rows.tsv", home / "imported", format="bottom-up"),
    "train-concepts": lambda home, turn: train_concepts(home / "imported", home / "captions.json", words=2 + turn % 9),
    "vacuum": lambda home, turn: vacuum(home / ("extracted", "imported")[turn % 2]),
}


def run(job, home, turn, began, largest_file=None):
    scheduler.FIRST_TASK_SECONDS = scheduler.LONGEST_TASK_SECONDS = 0.01
    importing.SHARD_IMAGES = 2
    if largest_file:
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
    began.set()
    try:
        JOBS[job](home, turn)
    except (FeatshardError, OSError):  # what the command prints without a traceback
        sys.exit(CLEAR_ERROR)


def read(home, stop, reads):
    """Compares random records with those of unbroken jobs, and concepts with what they were at first sight."""
    random, first_sight = np.random.default_rng(0), {}
    pairs = [
        [FeatureStore.open(place / name) for place in (home, home / "unbroken")] for name in ("extracted", "imported")
    ]
    while not stop.wait(0.002):
        store, unbroken = pairs[random.integers(2)]
        if random.random() < 0.02:
            store.refresh()
        for group in store.groups():
            for image in random.choice(list(store.ids(group)), 2).tolist():
                found = store.get(image, group)
                if group == "concepts":
                    np.testing.assert_equal(found, first_sight.setdefault((store.version(group).id, image), found))
                else:
                    np.testing.assert_allclose(found["features"], unbroken.get(image, group)["features"], 2e-3, 1e-4)
                reads.value += 1
