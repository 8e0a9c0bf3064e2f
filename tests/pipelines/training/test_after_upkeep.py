"""Runs and trained detectors beside a store whose images move and go."""

import numpy as np

from featshard.pipelines import borrow_concepts, caption, remove, train, train_concepts
from featshard.store import FeatureStore
from featshard.store.writer import open_writer
from tests.support.scenes import SCHEDULE, quick_config, write_captions, write_store
from tests.support.stores import traces


def test_a_run_resumes_and_finds_its_splits_after_every_file_was_renamed(tmp_path):
    root = write_store(tmp_path / "store", range(27))
    captions = write_captions(tmp_path / "captions.json", range(18), range(18, 24), range(24, 27))
    options = {"model": quick_config("updown"), "schedule": SCHEDULE, "scst_epochs": 0}
    unbroken = train(root, captions, tmp_path / "unbroken", xe_epochs=2, **options)
    train(root, captions, tmp_path / "run", xe_epochs=1, **options)
    with open_writer(root) as writer:
        entries = {f"other/{99 - at}.jpg": writer.catalog().entry(at) for at in range(27)}
        moves = {entry.id: name for name, entry in entries.items()}
        writer.publish(images=[entry._replace(id=name) for name, entry in entries.items()], moves=moves)
    resumed = train(root, captions, tmp_path / "run", xe_epochs=2, **options)
    assert [epoch.train for epoch in resumed.history] == [epoch.train for epoch in unbroken.history]
    captioned = caption(tmp_path / "run", root, split="test").captions
    assert {each.image for each in captioned} == {"other/73.jpg", "other/74.jpg", "other/75.jpg"}


def test_a_trained_detector_loses_the_digest_and_stays_the_same_version(tmp_path):
    root = write_store(tmp_path / "store", range(27))
    version = train_concepts(root, write_captions(tmp_path / "captions.json", range(18), range(18, 27), [])).version
    store = FeatureStore.open(root)
    digest, concepts = store.image("scene3").digest, store.get("scene4", "concepts")
    assert any("concept-detector" in name for name in traces(root, digest))
    remove(root, "scene3")
    assert traces(root, digest) == []
    borrow_concepts(other := write_store(tmp_path / "other", [4]), root)
    np.testing.assert_equal(FeatureStore.open(other).get("scene4", version), concepts)
