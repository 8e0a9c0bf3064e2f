from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

from featshard.pipelines import add_features
from featshard.pipelines.exchange import own_features
from featshard.store import FeatshardError, FeatureStore
from featshard.store.upkeep.vacuum import vacuum
from featshard.store.upkeep.verify import verify
from tests.support import stores
from tests.support.serving import serving


@pytest.fixture
def root(tmp_path):
    return stores.add(tmp_path / "store", stores.numbered(0, 8) | {"other/7.jpg": 70, "other/copy.jpg": 0})


def counts(report):
    return report.added, report.replaced, report.cached, report.failed


def embeddings(numbers, shift=0):
    return [(f"photos/{number}.jpg", {"vector": np.full(3, number + shift, np.float32)}) for number in numbers]


def test_every_numeric_type_is_kept_exactly_and_no_shard_is_rewritten(root):
    before = {path: path.stat().st_mtime_ns for path in root.glob("shards/*/*")}
    given = {kind: np.array([1, np.iinfo(kind).max], kind) for kind in ("int8", "uint16", "int64", "uint64")}
    given |= {kind: np.array([1 / 3, -0.0], kind) for kind in ("float16", "float32", "float64", "complex128")}
    given |= {"flags": np.array([True, False]), "turned": np.arange(6.0).reshape(2, 3).T}
    assert counts(add_features(root, "mine", {"1.jpg": given})) == (1, 0, 0, 0)
    store = FeatureStore.open(root)
    for name, array in store.get("1.jpg", "mine").items():
        np.testing.assert_array_equal(array, given[name], strict=True)
    assert before.items() <= {path: path.stat().st_mtime_ns for path in root.glob("shards/*/*")}.items()
    assert (store.version("mine").models, store.version("mine").spec) == ({}, {})


def test_tensors_lists_and_numbers(root):
    half = torch.tensor([1 / 3, 1e30], dtype=torch.bfloat16)
    common = {"half": half, "tracked": [torch.ones(2, requires_grad=True)], "swapped": np.array([1, 2], ">i4")}
    rows = [
        (Path("photos/1.jpg"), common | {"score": 1, "ids": []}),
        (np.int64(2), common | {"score": 0.5, "ids": [4]}),
    ]
    assert counts(add_features(root, "mine", rows)) == (2, 0, 0, 0)
    batch = FeatureStore.open(root).batch(["1.jpg", "2.jpg"], "mine")
    np.testing.assert_array_equal(batch["half"][0], half.float().numpy(), strict=True)
    np.testing.assert_array_equal(batch["ids"], np.array([[0], [4]]), strict=True)
    assert (batch["score"].tolist(), batch["swapped"][0].tolist()) == ([[1], [0.5]], [1, 2])
    assert batch["tracked"].shape == (2, 1, 2)


def test_lengths_vary_down_to_none_and_read_back_everywhere(root, monkeypatch):
    monkeypatch.setattr(own_features, "ROWS_SAMPLED", 2)
    monkeypatch.setattr(own_features, "SHARD_IMAGES", 2)
    lengths = {"1.jpg": 2, "2.jpg": 2, "3.jpg": 5, "4.jpg": 0}
    rows = {name: {"boxes": np.ones((n, 4), np.int16), "scores": np.ones(n)} for name, n in lengths.items()}
    assert add_features(root, "faces", rows | {"5.jpg": {"boxes": [], "scores": []}}).added == 5
    vacuum(root)
    assert verify(root).damage == []
    with serving(root) as service:
        for store in (FeatureStore.open(root), service.open()):
            np.testing.assert_equal(store.get_many(rows, "faces"), list(rows.values()))
            assert store.batch(lengths, "faces")["count"].tolist() == list(lengths.values())
            assert store.batch(["4.jpg", "5.jpg"], "faces")["boxes"].shape == (2, 0, 4)
        for name in ("3.jpg", "4.jpg"):
            np.testing.assert_equal(
                safetensors.numpy.load(service.request(f"/v1/records/faces/{name}").data), rows[name]
            )


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (("absent.jpg", {"vector": np.ones(3)}), "no image"),
        (("7.jpg", {"vector": np.ones(3)}), "fits 2 images"),
        (("5.jpg", {"vector": np.ones(4)}), "shape (4,), not the group's 3"),
        (("5.jpg", {"vector": np.ones((3, 1))}), "shape (3, 1)"),
        (("5.jpg", {"vector": [1, np.nan, 1]}), "NaN"),
        (("5.jpg", {"vector": [0.1, 0.2, 0.3]}), "float32 cannot hold exactly"),
        (("5.jpg", {"vector": [[1], [2, 3]]}), "not an array"),
        (("5.jpg", {"vector": "a dog"}), "not numbers"),
        (("5.jpg", {"vectr": np.ones(3)}), "its fields are ['vectr']"),
        (("5.jpg", np.ones(3)), "not a dictionary"),
        ("5.jpg", "not a pair"),
    ],
)
def test_a_bad_row_is_listed_even_if_it_comes_first(root, row, reason):
    report = add_features(root, "mine", [row, *embeddings([1, 2])])
    assert counts(report) == (2, 0, 0, 1)
    assert reason in report.failures[0].reason
    assert list(FeatureStore.open(root).ids("mine")) == ["photos/1.jpg", "photos/2.jpg"]


def test_variable_says_what_the_first_rows_do_not(root):
    rows = [*embeddings([1, 2]), ("3.jpg", {"vector": np.ones(9, np.float32)})]
    assert counts(add_features(root, "mine", rows, variable=["vector"])) == (3, 0, 0, 0)


def test_other_values_are_neither_ignored_nor_taken_unasked(root):
    add_features(root, "mine", embeddings([1, 2]))
    rows = embeddings([1, 3]) + embeddings([2], shift=10)
    report = add_features(root, "mine", rows)
    assert counts(report) == (1, 0, 1, 1)
    assert "replace=True" in report.failures[0].reason
    assert FeatureStore.open(root).get("2.jpg", "mine")["vector"][0] == 2
    assert counts(add_features(root, "mine", rows, replace=True)) == (0, 1, 2, 0)
    vacuum(root)
    assert FeatureStore.open(root).batch(["1.jpg", "2.jpg"], "mine")["vector"][:, 0].tolist() == [1, 12]


def test_copies_of_a_photograph_cannot_differ(root):
    (first,), other = embeddings([0]), {"vector": np.ones(3, np.float32)}
    report = add_features(root, "mine", [first, ("copy.jpg", first[1]), ("copy.jpg", other)], replace=True)
    assert counts(report) == (1, 0, 1, 1)
    assert "a copy of photos/0.jpg" in report.failures[0].reason


def test_an_interrupted_call_keeps_its_rows_though_they_share_a_buffer(root):
    def rows(stop):
        buffer = np.zeros(3, np.float32)
        for number in range(1, 6):
            if number == stop:
                raise KeyboardInterrupt
            buffer[:] = number
            yield f"{number}.jpg", {"vector": buffer}

    with pytest.raises(KeyboardInterrupt):
        add_features(root, "mine", rows(stop=4))
    assert counts(add_features(root, "mine", rows(stop=None))) == (2, 0, 3, 0)


@pytest.mark.parametrize(
    ("group", "field"),
    [
        *((group, "a") for group in ("regions", "Concepts", "dino.grid", "../up", "", "id", stores.GRID.id)),
        *(("mine", field) for field in ("count", "__metadata__", "", 3)),
    ],
)
def test_names_that_clash_are_refused(root, group, field):
    with pytest.raises(FeatshardError, match=r"name"):
        add_features(root, group, [("1.jpg", {field: 1})])
    assert FeatureStore.open(root).groups() == ["regions", "grid"]


def test_a_later_call_cannot_change_the_fields(root):
    add_features(root, "mine", embeddings([1]))
    with pytest.raises(FeatshardError, match=r"other fields.*vector \(3 float32\)"):
        add_features(root, "mine", [("2.jpg", {"score": 1})], replace=True)
