import base64
import json
import os

import numpy as np
import pytest
from msgspec.structs import replace

from featshard.pipelines import export_features
from featshard.store import FeatshardError, FeatureStore
from featshard.store.formats import FORMATS
from featshard.store.layout import records
from featshard.store.layout.shards import ShardWriter
from featshard.store.layout.versions import UNLABELLED, scored_ids
from featshard.store.writer import open_writer
from tests.support.photo_stores import add_folder
from tests.support.photos import featshard
from tests.support.scenes import scene, versions, write_store


@pytest.fixture
def out(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


def test_a_second_set_with_regions_that_have_no_attribute(tmp_path, out):
    root = write_store(tmp_path / "store", [2])
    regions, grid, whole, _ = (replace(each, group=f"dino.{each.group}") for each in versions({"model": "other"}))
    names = regions.names | {"attributes": ["red", UNLABELLED]}
    regions = replace(regions, fields=(*regions.fields, *scored_ids("attributes", "attribute_scores")), names=names)
    arrays = scene(4)
    arrays["regions"] |= {"attributes": np.array([1, 0], np.int32), "attribute_scores": np.ones(2, np.float32)}
    with open_writer(root) as writer:
        for version in (regions, grid, whole):
            writer.declare(version)
            shard = ShardWriter(writer.scratch, version, device="cpu", precision="float32")
            shard.add(
                records.encode(FeatureStore.open(root).image("scene2").digest, version.fields, arrays[version.kind])
            )
            writer.publish([shard.seal()])
    export_features(root, out / "rows.tsv", format="lxmert", feature_set="dino")
    cells = (out / "rows.tsv").read_text().split("\t")
    assert np.frombuffer(base64.b64decode(cells[5]), "<i8").tolist() == [-1, 0]
    assert json.loads((out / "rows.tsv.names.json").read_text())["attributes"][0] == "red"
    export_features(root, out / "grid", format="npz", group="grid", feature_set="dino")
    np.testing.assert_equal(np.load(out / "grid/cocotalk_att/scene2.npz")["feat"], arrays["grid"]["features"])
    np.testing.assert_equal(np.load(out / "grid/cocotalk_fc/scene2.npy"), arrays["global"]["features"])
    with pytest.raises(FeatshardError, match=r"no 'clip\.regions'"):
        export_features(root, out / "other.tsv", format="lxmert", feature_set="clip")


@pytest.mark.parametrize("format", FORMATS)
def test_an_export_replaces_only_its_own_unchanged_output(tmp_path, out, format):
    root = write_store(tmp_path / "store", [2])
    for _ in range(2):
        export_features(root, out / "export", format=format)
    edited = out / ("export/cocobu_fc/scene2.npy" if format == "npz" else "export")
    edited.write_text("mine")
    with pytest.raises(FeatshardError, match="--overwrite"):
        export_features(root, out / "export", format=format)
    assert edited.read_bytes() == b"mine"
    export_features(root, out / "export", format=format, overwrite=True)
    assert edited.read_bytes() != b"mine"


def test_the_list_of_ids_follows_the_rule_and_does_not_outlive_its_export(tmp_path, out):
    root = write_store(tmp_path / "store", [2])
    (out / "a.tsv.ids.jsonl").write_text("mine")
    with pytest.raises(FeatshardError, match=r"ids\.jsonl.*--overwrite"):
        export_features(root, out / "a.tsv", format="bottom-up")
    assert os.listdir(out) == ["a.tsv.ids.jsonl"]
    export_features(root, out / "a.tsv", format="bottom-up", overwrite=True)
    export_features(root, out / "a.tsv", format="lxmert")
    assert sorted(os.listdir(out)) == ["a.tsv", "a.tsv.names.json"]


def test_a_changed_photograph_is_listed_and_left_out(tmp_path, out):
    (folder := tmp_path / "photos").mkdir()
    for name in "ab":
        (folder / f"{name}.jpg").write_text(name)
    root = add_folder(tmp_path / "store", folder)
    (folder / "a.jpg").write_text("edited")
    report = export_features(root, out / "a.tsv", format="lxmert")
    assert (report.exported, report.left_out, [each.id for each in report.failures]) == (1, 0, ["photos/a.jpg"])
    assert [line[:2] for line in (out / "a.tsv").read_text().splitlines()] == ["b\t"]
    assert export_features(root, out / "a.tsv", format="lxmert", allow_changed=True).exported == 2


def test_a_folder_in_a_caption_files_name_is_not_ignored(tmp_path, out):
    root, captions = write_store(tmp_path / "store", [2], folder="test"), tmp_path / "captions.json"
    images, annotations = [{"id": 5, "file_name": "train/scene2.jpg"}], [{"image_id": 5, "caption": "a dog"}]
    captions.write_text(json.dumps({"images": images, "annotations": annotations}))
    with pytest.raises(FeatshardError, match="--ignore-folders"):
        export_features(root, out / "a.tsv", format="bottom-up", captions=captions)
    export_features(root, out / "a.tsv", format="bottom-up", captions=captions, ignore_folders=True)
    assert (out / "a.tsv").read_text().startswith("5\t")


def test_a_caption_file_is_read_and_matched_as_for_training(tmp_path, out):
    for split in ("train", "test"):
        (tmp_path / "ds" / split).mkdir(parents=True)
        (tmp_path / "ds" / split / "1.jpg").write_text(split)
    (captions := tmp_path / "ds/train/metadata.csv").write_text("image_id,image,de,en\n5,1.jpg,ein roter Hut,a red hat")
    root = add_folder(tmp_path / "other", tmp_path / "ds/test")
    with pytest.raises(FeatshardError, match="names no image"):
        export_features(root, out / "a.tsv", format="bottom-up", captions=captions, caption_column="en")
    root = add_folder(tmp_path / "store", tmp_path / "ds")
    featshard("export", root, "-o", out / "a.tsv", "--format=bottom-up", "--captions", captions, "--caption-column=en")
    featshard("import", out / "a.tsv", "-o", tmp_path / "again", "--captions", captions, "--caption-column=en")
    back, stored = FeatureStore.open(tmp_path / "again"), FeatureStore.open(root)
    np.testing.assert_equal(back.get("1.jpg", "regions"), stored.get("ds/train/1.jpg", "regions"))
