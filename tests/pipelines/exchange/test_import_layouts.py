"""Layouts that other tools have published, and what an import says about them."""

import base64
import json

import h5py
import numpy as np
import pytest

from featshard.pipelines import import_features
from featshard.store import FeatshardError, FeatureStore
from tests.support.photos import featshard
from tests.support.shared_data import shared

RANDOM = np.random.default_rng(0)
FEATURES = RANDOM.random((3, 64), np.float32)
BOXES = np.array([[0, 0, 50.5, 40], [10, 10, 600, 470], [5, 6, 7, 8]], np.float32)
REGIONS = {"features": FEATURES.astype(np.float16), "boxes": BOXES}


def encoded(array):
    return base64.b64encode(np.ascontiguousarray(array)).decode()


def row(image=1, boxes=BOXES, features=FEATURES, count=3):
    return [image, 640, 480, count, encoded(boxes), encoded(features)]


def table(path, *rows, end="\n"):
    path.write_bytes("".join("\t".join(map(str, cells)) + end for cells in rows).encode())
    return path


def imported(source, **options):
    report = import_features(source, source.parent / "store", **options)
    return FeatureStore.open(source.parent / "store"), report


def assert_regions(store, image, size=(640, 480), regions=REGIONS):
    assert store.image(image)[1:3] == size
    np.testing.assert_equal(store.get(image, "regions"), regions)


@pytest.mark.parametrize(
    "cells",
    [
        row(boxes=BOXES.astype(np.float64)),
        row(features=FEATURES.astype(np.float64)),
        row(features=REGIONS["features"].astype(np.float64)),
    ],
    ids=["boxes", "features", "features that were float16"],
)
def test_a_table_of_float64(tmp_path, cells):
    assert_regions(imported(table(tmp_path / "in.tsv", cells), format="bottom-up")[0], 1)


def test_a_wrong_count_is_not_taken_for_float64(tmp_path):
    with pytest.raises(FeatshardError, match="boxes do not fit its count of 1"):
        imported(table(tmp_path / "in.tsv", row(boxes=BOXES[:2], features=FEATURES[:2], count=1)))


def test_lines_may_end_in_cr_alone(tmp_path):
    store, report = imported(table(tmp_path / "in.tsv", row(1), row(2)[:3], row(3), end="\r"))
    assert (list(store), report.failures[0].reason[:7]) == (["1", "3"], "line 2:")


def test_a_header_decides_the_order_of_the_columns(tmp_path):
    header = ["", "features", "img_h", "img_w", "num_boxes", "image_id", "boxes", "note"]
    cells = [0, encoded(FEATURES), 480, 640, 3, "dog", encoded(BOXES), "fine"]
    store, report = imported(table(tmp_path / "in.tsv", header, cells), format="bottom-up")
    assert_regions(store, "dog")
    assert report.passed_over == ["the column note"]


@pytest.mark.parametrize(
    "cells",
    [[json.dumps({"num_boxes": 3, "features": encoded(FEATURES)})], [3, encoded(FEATURES)]],
    ids=["json", "plain"],
)
def test_oscar_is_a_format_of_its_own(tmp_path, cells):
    source = table(tmp_path / "in.tsv", [7, *cells])
    for other in ("bottom-up", "lxmert"):
        with pytest.raises(FeatshardError, match="its format is oscar"):
            imported(source, format=other)
    assert_regions(imported(source, format="oscar")[0], 7, (0, 0), {"features": REGIONS["features"]})


@pytest.mark.parametrize("features", [FEATURES, FEATURES.T], ids=["rows", "columns"])
def test_npz_arrays_under_other_names(tmp_path, features):
    (folder := tmp_path / "features").mkdir()
    np.savez(folder / "7.npz", x=features, bbox=BOXES, num_bbox=3, image_h=480, image_w=[640], info={"a": 1})
    (folder / "README.txt").touch()
    store, report = imported(folder)
    assert_regions(store, 7)
    assert report.passed_over == ["the files *.txt", "the arrays named info"]


def test_npy_files_with_boxes_and_pickles_beside_them(tmp_path):
    (folder := tmp_path / "features").mkdir()
    for name, array in {
        "a": FEATURES,
        "a_boxes": BOXES,
        "a_info": {},
        "a_2": FEATURES,
        "a_2_boxes": BOXES,
        "b": {},
    }.items():
        np.save(folder / name, array)
    store, report = imported(folder, format="npz")
    assert list(store) == ["a", "a_2"]
    assert_regions(store, "a_2", (0, 0))
    assert "is a pickle" in report.failures[0].reason
    assert report.passed_over == ["the files *_info.npy (pickles, which are never loaded)"]


def test_a_grid_with_its_channels_first(tmp_path):
    (folder := tmp_path / "features").mkdir()
    np.save(folder / "7", grid := RANDOM.random((1, 32, 2, 3)).astype(np.float16))
    np.testing.assert_equal(imported(folder)[0].get(7, "grid")["features"], grid[0].transpose(1, 2, 0))


@pytest.mark.parametrize("cells", [4, 6])
def test_hdf5_with_grids_and_sizes(tmp_path, cells):
    grid = RANDOM.random((cells, 8)).astype(np.float16)
    with h5py.File(tmp_path / "in.h5", "w") as file:
        arrays = {"features": FEATURES, "boxes": BOXES, "grids": grid, "size": [[480, 640]], "cls_prob": BOXES}
        file.update({f"a_b_{name}": array for name, array in arrays.items()} | {"classes": [1]})
    store, report = imported(tmp_path / "in.h5")
    assert_regions(store, "a_b")
    assert report.passed_over[:2] == ["the dataset classes", "the datasets *_cls_prob"]
    if cells == 4:
        np.testing.assert_equal(store.get("a_b", "grid")["features"], grid.reshape(2, 2, 8))
    else:
        assert (store.groups(), report.passed_over[2]) == (["regions"], "the datasets *_grids")


def test_a_refusal_gives_the_true_cause_and_makes_no_store(tmp_path):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["embeddings"] = FEATURES
    labels = [encoded(np.full(3, 5000)), encoded(np.ones(3, np.float32))] * 2
    cases = {
        "its format is hdf5": (tmp_path / "in.h5", "lxmert"),
        "It has 'embeddings'": (tmp_path / "in.h5", None),
        "--labels gives a longer list": (table(tmp_path / "in.tsv", [*row()[:3], *labels, *row()[3:]]), None),
    }
    for cause, (source, format) in cases.items():
        with pytest.raises(FeatshardError, match=cause):
            imported(source, format=format)
    assert not (tmp_path / "store").exists()


def test_a_wrong_file_does_not_stay_under_failed(tmp_path):
    right, other = table(tmp_path / "in.tsv", row(1)), table(tmp_path / "other.tsv", row(1, boxes=BOXES + 1))
    with pytest.raises(FeatshardError, match=r"narrow\.tsv"):
        import_features([right, table(tmp_path / "narrow.tsv", row(2, features=BOXES))], tmp_path / "store")
    store, report = imported(other)
    assert (report.failed, list(store), store.failures()) == (1, ["1"], [])


def test_the_folders_of_a_caption_file_stay_in_the_ids(tmp_path):
    images = [{"id": 1, "file_name": "train/a.jpg"}, {"id": 2, "file_name": "test/a.jpg"}]
    annotations = [{"image_id": number, "caption": "a dog"} for number in (1, 2)]
    (tmp_path / "captions.json").write_text(json.dumps({"images": images, "annotations": annotations}))
    store, _ = imported(table(tmp_path / "in.tsv", row(1), row(2)), captions=tmp_path / "captions.json")
    assert list(store) == ["train/a.jpg", "test/a.jpg"]


@pytest.mark.parametrize(
    ("source", "format", "images", "width", "size", "note"),
    [
        ("hdf5-dlct-grids-size/align.hdf5", "hdf5", [139], 2048, (640, 480), "_mask"),
        ("tsv-float64-boxes/features.tsv", "bottom-up", [139, 802], 2048, (640, 480), None),
        ("npz-milvlg-x-bbox/features", "npz", [139, 802], 2048, (640, 480), "info"),
        ("npy-mmf/features", "npz", [139, 802], 2048, (0, 0), "_info.npy (pickles"),
        ("tsv-oscar-vinvl/val.feature.tsv", None, [139, 802], 2054, (0, 0), None),
    ],
)
def test_the_reported_cases(tmp_path, source, format, images, width, size, note):
    options = ["--format", format] if format else []
    said = featshard("import", shared(f"faults/{source}"), *options, "-o", tmp_path / "store").stderr
    assert note in said if note else "Passing over" not in said
    store = FeatureStore.open(tmp_path / "store")
    assert len(store) == len(images)
    for image in images:
        regions = store.get(image, "regions")
        assert (regions["features"].shape, store.image(image)[1:3]) == ((4, width), size)
        if size != (0, 0):
            corners = regions["boxes"].reshape(4, 2, 2)
            assert ((corners[:, 0] >= 0) & (corners[:, 0] + 1 < corners[:, 1]) & (corners[:, 1] <= size)).all()
    if format == "hdf5":
        assert store.get(139, "grid")["features"].shape == (7, 7, 2048)


def test_a_size_that_is_no_number_is_named(tmp_path):
    _, report = imported(table(tmp_path / "in.tsv", row(1), [2, "640 px", *row()[2:]]))
    assert report.failures[0].reason == "line 2: its width is '640 px', which is no count of pixels"


def test_features_of_another_network_are_not_mixed_in(tmp_path):
    """Published rows stand for one network, and the same with their channels shuffled for another."""
    lines = shared("data/formats/bottom_up_trainval_resnet101_faster_rcnn_genome_36_10rows.tsv").read_text()
    rows, order = [line.split("\t") for line in lines.splitlines()], np.random.default_rng(0).permutation(2048)
    imported(table(tmp_path / "train.tsv", *rows[:5]))
    features = [np.frombuffer(base64.b64decode(cells[5]), "<f4").reshape(-1, 2048) for cells in rows[5:]]
    other = [
        [f"9{cells[0]}", *cells[1:5], encoded(each[:, order])] for cells, each in zip(rows[5:], features, strict=True)
    ]
    with pytest.raises(FeatshardError, match=r"other\.tsv seem to come from another network"):
        imported(table(tmp_path / "other.tsv", *other))
    assert len(imported(table(tmp_path / "val.tsv", *rows[5:]))[0]) == 10
    assert len(imported(tmp_path / "other.tsv", detector="unknown")[0]) == 15
