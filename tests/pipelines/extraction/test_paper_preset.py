import json
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from PIL import Image

from featshard.compute.runtime import Runtime
from featshard.extract.producer import Photo, Producer
from featshard.extract.settings import MovedWeights
from featshard.pipelines import caption, extract, repair, show, train
from featshard.pipelines.extraction.given_boxes import GivenBoxes
from featshard.pipelines.extraction.uploads import Upload, open_uploads
from featshard.pipelines.viewing import findings
from featshard.pipelines.viewing import show as pictures
from featshard.store import FeatshardError, FeatureStore
from featshard.store.errors import ConflictError
from featshard.store.layout.catalog import content_digest
from featshard.store.upkeep.diff import diff
from featshard.store.upkeep.summary import summarise
from featshard.store.upkeep.vacuum import vacuum
from tests.support.photos import QUICK, cosines, featshard, write_image, write_images
from tests.support.scenes import SCHEDULE, quick_config
from tests.support.shallow_frcnn import shallow_frcnn


def test_all_groups_in_process_and_on_ray(seeded_frcnn, seeded_resnet152, photos, tmp_path):
    weights = ["--preset", "paper", "--detector-weights", seeded_frcnn, "--backbone-weights", seeded_resnet152]
    featshard("extract", photos, "-o", tmp_path / "here", *weights)
    featshard("extract", photos, "-o", tmp_path / "ray", *weights, "--workers", 2)
    store = FeatureStore.open(tmp_path / "ray")
    report = diff(FeatureStore.open(tmp_path / "here"), store)
    assert {group: each.compared for group, each in report.items()} == dict.fromkeys(
        ["regions", "grid", "global", "concepts"], 3
    )
    assert min(measure.worst for each in report.values() for measure in each.measures.values()) > 0.97
    regions = store.get("coffee", "regions")
    with (
        mock.patch.object(findings, "LEAST_SCORE", 0),  # seeded weights are sure of nothing
        mock.patch.object(pictures, "draw_boxes", wraps=pictures.draw_boxes) as drawing,
    ):
        show(tmp_path / "ray", "coffee", tmp_path / "coffee.png")
    attribute, label = (store.names("regions", field)[regions[field][0]] for field in ("attributes", "labels"))
    assert drawing.call_args.args[1][0].text.startswith(f"{attribute} {label} ")


def test_odd_pictures_give_valid_regions(seeded_frcnn, photos, tmp_path):
    photo, folder = Image.open(photos / "coffee.png"), tmp_path / "odd"
    folder.mkdir()
    odd = {"grey": photo.convert("L"), "icon": photo.resize((20, 20)), "panorama": photo.resize((3000, 300))}
    odd |= {"blank": Image.new("RGB", (300, 200), "white"), "sliver": photo.resize((1, 3000))}
    for name, image in odd.items():
        image.save(folder / f"{name}.png")
    assert (
        extract(
            folder, tmp_path / "store", features=["regions", "concepts"], preset="paper", detector_weights=seeded_frcnn
        ).failed
        == 0
    )
    for name, image in odd.items():
        regions = FeatureStore.open(tmp_path / "store").get(name, "regions")
        corners = regions["boxes"].reshape(-1, 2, 2)
        assert len(corners) == 36 or (name == "sliver" and len(corners) > 0)
        assert (corners >= 0).all()
        assert (corners <= image.size).all()
        assert (corners[:, 1] > corners[:, 0]).all()
        # Some of a sliver's proposals round to beside its one column of cells, where pooling gives zeros.
        assert regions["features"].any(axis=1).mean() >= (0.5 if name == "sliver" else 1)


def test_screened_regions_do_not_pass_for_float32(seeded_frcnn, photos, tmp_path, monkeypatch):
    monkeypatch.setattr("featshard.compute.runtime._cpu_has_bfloat16", lambda: False)
    options = {
        "preset": "paper",
        "detector_weights": seeded_frcnn,
        "detector_size": (64, 96),
        "features": ["regions"],
        "device": "cpu",
    }
    extract(photos / "coffee.png", tmp_path, **options)
    assert summarise(tmp_path).groups["regions"].records_by_precision == {"cpu screened float32": 1}
    again = [extract(photos / "coffee.png", tmp_path, precision="float32", **options).extracted for _ in range(2)]
    assert again == [1, 0]


def test_given_boxes(seeded_frcnn, photos, tmp_path):
    small = {
        "preset": "paper",
        "detector_weights": seeded_frcnn,
        "detector_size": (200, 333),
        "features": ["regions", "concepts"],
    }
    extract(photos / "coffee.png", tmp_path / "detected", selection="caffe-adaptive", **small)
    detected = FeatureStore.open(tmp_path / "detected").get("coffee", "regions")
    assert 10 <= len(detected["boxes"]) <= 100

    folder, store = shutil.copytree(photos, tmp_path / "photos"), tmp_path / "given"
    shutil.copy(folder / "coffee.png", folder / "copy.png")
    boxes = {"coffee.png": detected["boxes"].tolist(), "copy": [[-5, 0, 9000, 50]], "chelsea": [], "absent": []}
    (tmp_path / "boxes.json").write_text(json.dumps(boxes))
    report = extract(folder, store, boxes=tmp_path / "boxes.json", **small)
    assert (report.extracted, [failure.id for failure in report.failures]) == (3, ["photos/astronaut.png"])
    given = FeatureStore.open(store).get("coffee", "regions")
    np.testing.assert_equal(given["boxes"], detected["boxes"])
    np.testing.assert_equal(given["labels"], detected["labels"])
    assert cosines(given["features"], detected["features"]).min() > 0.9999

    report = extract(folder, store, boxes=boxes | {"copy": [[0, 0, 90, 50]] * 2}, **small)
    assert (report.extracted, report.cached) == (1, 2)
    (folder / "copy.png").touch()
    extract(folder, store, **QUICK)
    vacuum(store)
    assert FeatureStore.open(store).batch(["copy", "chelsea"], "regions")["count"].tolist() == [2, 0]
    with pytest.raises(ConflictError, match="at the boxes given with --boxes"):
        extract(folder, store, **small)


def test_a_set_that_detects_ignores_the_boxes_given_for_another():
    picture, boxes = Image.effect_noise((64, 48), 60).convert("RGB"), np.float32([[1, 2, 30, 40]])
    with shallow_frcnn() as load, torch.inference_mode():
        model = load(Runtime(torch.device("cpu"), torch.float32))
        alone, beside = (model([model.prepare(Photo(picture, each))])[0].boxes for each in (None, boxes))
    assert torch.equal(alone, beside)


def test_boxes_from_a_coco_file(tmp_path):
    images = [{"id": 7, "file_name": "COCO_val2014_000000000007.jpg"}]
    (tmp_path / "coco.json").write_text(
        json.dumps({"images": images, "annotations": [{"image_id": 7, "bbox": [1, 2, 3, 4]}]})
    )
    (boxes,) = GivenBoxes(tmp_path / "coco.json").for_images(["val2017/000000000007.jpg"]).values()
    assert boxes.tolist() == [[1, 2, 4, 6]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.jpg,1,2,3,4", "not JSON"),
        ('{"a": [1, 2, 3, 4]}', "lists of four numbers"),
        ('{"a": [[50, 50, 10, 10]]}', "not a width and height"),
        ('{"a": [[0, 0, NaN, 10]]}', "has the box"),
        ('{"a": [[0.1, 0.1, 0.9, 0.9]]}', "pixels"),
        ('{"a": [], "a": []}', "'a' twice"),
        ('{"a": [], "a.jpg": []}', "twice"),
        ('{"b": []}', "fits 2 images"),
        ('{"c": []}', "none of the images"),
    ],
)
def test_bad_box_files(tmp_path, text, message):
    (tmp_path / "boxes.json").write_text(text)
    with pytest.raises(FeatshardError, match=rf"boxes\.json.*{message}"):
        GivenBoxes(tmp_path / "boxes.json").for_images(["x/a.jpg", "x/b.jpg", "y/b.jpg"])


def test_without_detectron2_the_option_says_how_to_install_it(tmp_path, monkeypatch):
    monkeypatch.setattr("featshard.extract.detectors.detectron.spec.find_spec", lambda name: None)
    with pytest.raises(FeatshardError, match="conda-forge"):
        extract(write_image(tmp_path / "a.png", 0), tmp_path / "store", detector="detectron2:any.yaml")


@pytest.mark.parametrize("has_specs", [True, False], ids=["new store", "released store"])
def test_repair_uploads_and_captions_of_photographs(seeded_frcnn, tmp_path, monkeypatch, has_specs):
    folder, store = write_images(tmp_path / "photos", 4), tmp_path / "store"
    options = {"detector": "frcnn", "detector_weights": seeded_frcnn, "detector_size": (64, 96), "selection": "caffe"}
    describe = Producer.describe
    with monkeypatch.context() as patch:
        if not has_specs:
            patch.setattr(Producer, "describe", lambda *args, **details: replace(describe(*args, **details), spec={}))
        extract(folder, store, features=["regions", "concepts"], precision="float32", **options)
    before = FeatureStore.open(store).get("3", "regions")
    shutil.rmtree(next(store.glob("shards/regions-*")))
    assert repair(store).computed == 4
    np.testing.assert_allclose(FeatureStore.open(store).get("3", "regions")["features"], before["features"], 2e-3, 1e-3)

    rows = [f"{n}.png,a {'red' if n % 2 else 'blue'} picture,{'train' if n < 2 else 'val'}\n" for n in range(4)]
    (tmp_path / "captions.csv").write_text("image,caption,split\n" + "".join(rows * 5))
    train(
        store,
        tmp_path / "captions.csv",
        tmp_path / "run",
        model=quick_config("updown"),
        schedule=SCHEDULE,
        scst_epochs=0,
    )
    with open_uploads(store, tmp_path / "uploads", MovedWeights(), "cpu", "float32") as uploads:
        file = write_image(uploads.scratch / "received", 9)
        (stored,) = uploads.add([Upload(file, content_digest(file.read_bytes()))], FeatureStore.open(store)).values()
    (uploaded,) = caption(tmp_path / "run", store, images=[stored.id], precision="float32").captions
    (fresh,) = caption(tmp_path / "run", write_image(tmp_path / "new.png", 9), precision="float32").captions
    assert (fresh.caption, fresh.score) == (uploaded.caption, pytest.approx(uploaded.score, abs=1e-3))
