"""Exports to Parquet and .npy, and the PyTorch Dataset, each with the example that the manual gives for it."""

import json
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from featshard.pipelines import add_features, export_features
from featshard.store import FeatshardError, FeatureStore, outputs
from featshard.store.formats import TABLE_FORMATS, tables
from featshard.store.layout.versions import VARIABLE, Field, Version
from tests.support.photos import featshard
from tests.support.scenes import ANIMALS, scene, write_captions, write_store
from tests.support.stores import GRID, add, numbered

MANUAL = Path(__file__).parents[3] / "docs/exchange.md"
IDS = [f"scenes/scene{number}.jpg" for number in range(7)]


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(tables, "CHUNK_IMAGES", 3)
    monkeypatch.chdir(tmp_path)
    return write_store(tmp_path / "photos.store", range(7))


def example(containing):
    return next(x for x in re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL) if containing in x)


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.mark.parametrize("group", ["regions", "grid", "global", "concepts"])
def test_parquet_holds_every_field_with_the_ids(store, group):
    assert export_features(store, "out.parquet", format="parquet", group=group).exported == 7
    assert pq.ParquetFile("out.parquet").num_row_groups == 3
    rows = pq.read_table("out.parquet").to_pylist()
    assert [(row["id"], row["width"], row["height"]) for row in rows] == [(image, 100, 100) for image in IDS]
    for number, row in enumerate(rows):
        for field, array in scene(number)[group].items():
            assert row[field] == array.tolist()
        if group == "regions":
            assert row["labels_names"] == [ANIMALS[label] for label in row["labels"]]


@pytest.mark.parametrize("group", ["regions", "grid", "global", "concepts"])
def test_npy_equals_a_batch(store, group):
    featshard("export", store, "--format", "npy", "--group", group, "-o", "out.npy")
    assert [(line["id"], line["image"]) for line in lines("out.npy.ids.jsonl")] == list(enumerate(IDS))
    batch = FeatureStore.open(store).batch(IDS, group)
    if group in ("grid", "global"):
        del batch["count"]
    for index, (field, expected) in enumerate(batch.items()):
        found = np.load(f"out.{field}.npy" if index else "out.npy", mmap_mode="r")
        np.testing.assert_equal(found, expected)
        assert found.dtype == (np.float32 if expected.dtype == np.float16 else expected.dtype)


def test_own_fields_of_any_length_type_and_name(store):
    def own(n):
        return {"id": np.arange(n), "points": np.ones((2, 3)), "seen": n > 1, "corners": np.ones((n, 2), np.uint8)}

    add_features(store, "mine", [(IDS[n], own(n)) for n in range(3)])
    assert export_features(store, "out.parquet", format="parquet", group="mine").left_out == 4
    columns = pq.read_table("out.parquet").to_pydict()
    assert (columns["id"], columns["mine.id"]) == (IDS[:3], [[], [0], [0, 1]])
    assert (columns["seen"], columns["corners"][:2]) == ([[False], [False], [True]], [[], [[1, 1]]])
    export_features(store, "out.npy", format="npy", group="mine")
    assert np.load("out.count.npy").tolist() == [0, 1, 2]
    assert lines("out.npy.ids.jsonl")[1]["rows"] == {"id": 1, "points": 2, "corners": 1}
    add_features(store, "waves", [(IDS[0], {"phase": np.array([1j])})])
    with pytest.raises(FeatshardError, match="Use npy"):
        export_features(store, "waves.parquet", format="parquet", group="waves")
    with pytest.raises(FeatshardError, match="parquet and npy take any group"):
        export_features(store, "mine.h5", format="hdf5", group="mine")


@pytest.mark.parametrize("format", TABLE_FORMATS)
def test_a_caption_file_chooses_the_images(store, format):
    report = export_features(store, "out", format=format, captions=write_captions(Path("c.json"), [4], [1], [99]))
    assert (report.exported, report.failed) == (2, 1)
    ids = [x["image"] for x in lines("out.ids.jsonl")] if format == "npy" else pq.read_table("out")["id"].to_pylist()
    assert ids == [IDS[4], IDS[1]]


def test_a_file_of_the_users_beside_the_output_stops_it(store):
    Path("out.boxes.npy").write_text("mine")
    with pytest.raises(FeatshardError, match=r"out\.boxes\.npy.*--overwrite"):
        export_features(store, "out.npy", format="npy")
    assert [path.read_text() for path in Path().glob("out*")] == ["mine"]


def test_nothing_stays_of_an_earlier_export_under_that_name(store):
    for group, name in (("regions", "out.npy"), ("regions", "out.other.npy"), ("global", "out.npy")):
        export_features(store, name, format="npy", group=group)
        Path("out.notes.npy").write_text("mine")
    left = {path.name for path in Path().glob("out*")}
    assert {x for x in left if "other" not in x} == {"out.npy", "out.npy.ids.jsonl", "out.notes.npy"}
    assert left >= {"out.other.npy", "out.other.boxes.npy", "out.other.npy.names.json"}


def test_an_interrupted_export_never_pairs_old_rows_with_new_ids(store, monkeypatch):
    export_features(store, "out.npy", format="npy", group="global")
    Path("out.npy").chmod(0o600)
    again = partial(export_features, store, "out.npy", format="npy", group="global")
    again()
    assert Path("out.npy").stat().st_mode & 0o777 == 0o600
    with monkeypatch.context() as patch:
        patch.setattr(outputs, "sync", lambda path: path.name == "out.npy" and 1 / 0)
        with pytest.raises(ZeroDivisionError):
            again(captions=write_captions(Path("c.json"), [4], [1], []))
    assert not Path("out.npy").exists()
    assert again().exported == len(lines("out.npy.ids.jsonl")) == len(np.load("out.npy"))


def test_the_manuals_example_reads_an_export(store):
    export_features(store, "global.npy", format="npy", group="global")
    exec(example("np.load"), names := {})
    np.testing.assert_equal(names["vectors"][names["ids"].index(IDS[3])], scene(3)["global"]["features"])


def test_the_manuals_dataset_runs_into_a_linear_layer(tmp_path, monkeypatch):
    wide = Version("regions", {}, (Field("features", "float16", (VARIABLE, 768)),))
    monkeypatch.setattr(
        "tests.support.stores.arrays_of", lambda seed, _: {"features": np.ones((1 + seed, 768), np.float16)}
    )
    add(tmp_path / "photos.store", numbered(0, 5), versions=[wide])
    (tmp_path / "example.py").write_text(example("nn.Linear"))
    printed = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True)
    assert printed.stdout == "torch.Size([5, 5, 10])\n", printed.stderr


def test_a_dataset_converts_features_but_neither_boxes_nor_ids(store):
    import torch

    from featshard.captioner.loading import FeatureDataset

    regions = FeatureDataset(store, dtype=torch.bfloat16)[0]["regions"]
    assert [regions[x].dtype for x in ("features", "boxes", "labels")] == [torch.bfloat16, torch.float32, torch.int32]
    assert FeatureDataset(store)[0]["regions"]["features"].dtype == torch.float16
    with pytest.raises(FeatshardError, match=r"torch\.float32"):
        FeatureDataset(store, dtype="float32")


@pytest.mark.parametrize(("format", "output"), [("parquet", "g.npy"), ("npy", "g.Parquet"), ("hdf5", "g.npy")])
def test_another_formats_suffix_is_refused(store, format, output):
    with pytest.raises(FeatshardError, match=f"but --format is {format}"):
        export_features(store, output, format=format)


def test_a_store_without_regions_asks_for_a_group(tmp_path):
    with pytest.raises(FeatshardError, match=r"groups: grid\. Choose one with --group"):
        export_features(add(tmp_path / "s", numbered(0, 1), versions=[GRID]), tmp_path / "g", format="parquet")
