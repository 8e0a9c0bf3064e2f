import numpy as np
import pytest

from featshard.store import FeatureStore
from featshard.store.upkeep.diff import compare_regions, diff
from tests.support.photos import cosines
from tests.support.stores import GRID, add, arrays_of, numbered


def test_missing_changed_and_renamed_images(tmp_path):
    first = add(tmp_path / "first", numbered(0, 4))
    second = add(tmp_path / "second", {"photos/0.jpg": 0, "photos/1.jpg": 10, "moved/2.jpg": 2, "new/9.jpg": 9})
    report = diff(FeatureStore.open(first), FeatureStore.open(second))
    regions, grid = report["regions"], report["grid"]
    assert (regions.compared, regions.only_in_first, regions.only_in_second) == (3, ["photos/3.jpg"], ["new/9.jpg"])
    assert regions.measures["box_agreement"].mean == pytest.approx(4 / 6)
    assert regions.measures["cosine"].mean == pytest.approx(1)
    changed = np.nan_to_num(cosines(arrays_of(1, GRID)["features"], arrays_of(10, GRID)["features"])).mean()
    assert grid.measures["cosine"].worst == pytest.approx(changed, abs=1e-5)
    assert grid.measures["cosine"].worst_image == "photos/1.jpg"


def test_a_group_that_only_one_store_has(tmp_path):
    first, second = add(tmp_path / "first", numbered(0, 2)), add(tmp_path / "second", numbered(0, 2), versions=[GRID])
    assert diff(FeatureStore.open(first), FeatureStore.open(second))["regions"].only_in_first == list(numbered(0, 2))


def test_boxes_pair_in_any_order_and_only_once():
    regions = arrays_of(3)
    shuffled = {name: array[[2, 0, 1, 1]] for name, array in regions.items()}
    measures = compare_regions(shuffled, regions)
    assert measures["box_agreement"].mean() == 0.75
    np.testing.assert_allclose(measures["cosine"], 1, atol=1e-6)
