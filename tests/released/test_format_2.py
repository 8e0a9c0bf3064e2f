"""A store with an edit, moves, a swap, a removal, and another that was interrupted. Later releases must open it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from featshard.pipelines import remove
from featshard.store import FeatureStore
from featshard.store.upkeep.vacuum import vacuum
from featshard.store.upkeep.verify import verify
from tests.support.stores import add, traces

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-2"
EXPECTED = json.loads((FIXTURE / "expected.json").read_text())


@pytest.fixture
def root(tmp_path):
    return shutil.copytree(FIXTURE / "store", tmp_path / "store")


def assert_whole(root, *added):
    store, sums, old_ids = FeatureStore.open(root), EXPECTED["sums"], EXPECTED["old_ids"]
    assert not verify(root).damage
    assert (list(store), store.old_ids()) == ([*sums, *added], old_ids)
    assert [failure.reason for failure in store.failures()] == ["the file is empty"]
    for name in (*sums, *old_ids):
        found = {group: store.get(name, group)["features"].sum(dtype=np.float64) for group in store.groups()}
        assert found == pytest.approx(sums[old_ids.get(name, name)], rel=1e-12)


def test_the_store_reads_finishes_its_removal_grows_and_vacuums(root):
    assert_whole(root)
    assert traces(root, digest := bytes.fromhex(EXPECTED["being_erased"]))
    add(root, {"photos/new.jpg": 100})
    assert traces(root, digest) == []
    vacuum(root)
    assert_whole(root, "photos/new.jpg")


def test_an_old_id_removes_its_image_under_every_name(root):
    assert remove(root, "photos/0.jpg").removed == ["photos/y.jpg"]
    assert traces(root, b"/0.jpg", b"/x.jpg", b"/y.jpg") == []
