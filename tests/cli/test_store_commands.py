import json
import shutil

import numpy as np
import pytest
from PIL import Image

from featshard.extract.settings import PRESETS
from featshard.store import FeatureStore
from tests.support.photos import QUICK_OPTIONS, featshard, write_images
from tests.support.stores import add, numbered


def test_extract_reports_failures_as_text_with_status_3(tmp_path):
    folder = write_images(tmp_path / "photos", 2)
    (folder / "[bold]\x1b[2J.jpg").touch()
    result = featshard("extract", folder, "-o", tmp_path / "store", *QUICK_OPTIONS, "--json", status=3)
    report = json.loads(result.stdout)
    assert (report["extracted"], report["cached"], report["failed"]) == (2, 0, 1)
    assert report["seconds"] > 0
    assert "Expected size" in result.stderr
    for text in (result.stderr, featshard("info", tmp_path / "store").stdout):
        assert r"[bold]\x1b[2J.jpg: the file is empty" in text


def test_a_rerun_imports_neither_torch_nor_ray(photos, compact_store):
    imports = featshard(
        "extract", photos, "-o", compact_store, "--preset", "compact", PYTHONPROFILEIMPORTTIME="1"
    ).stderr
    modules = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "numpy" in modules
    assert not modules & {"torch", "ray"}


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize(("features", "option"), [("regions", "-weights"), ("grid", "--backbone-weights")])
def test_weights_that_cannot_be_had(photos, tmp_path, preset, features, option):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "cache")}
    options = ["--preset", preset, "--features", features]
    message = featshard("extract", photos, "-o", tmp_path / "store", *options, status=1, **offline).stderr
    assert option in message
    assert "--preset" in message
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["extract", "nowhere", "-o", "s"], 1, "nowhere does not exist"),
        (["extract", ".", "-o", "s"], 1, "no images"),
        (["extract", ".", "-o", "s", "--features", "grids"], 2, "grids"),
        (["extract", ".", "-o", "s", "--detector-size", "600"], 2, "600/1000"),
        (["info", "."], 1, "not a feature store"),
        (["info", "127.0.0.1:1"], 1, "write http://127.0.0.1:1"),
        (["remove", "http://127.0.0.1:1", "a.jpg"], 1, "run this on its server"),
        (["vacuum", "nowhere"], 1, "does not exist"),
    ],
)
def test_mistakes(tmp_path, monkeypatch, arguments, status, message):
    monkeypatch.chdir(tmp_path)
    assert message in featshard(*arguments, status=status).stderr
    assert not list(tmp_path.iterdir())


def test_info_verify_vacuum_and_diff(tmp_path):
    store = add(tmp_path / "store", numbered(0, 2), numbered(2, 4))
    before = shutil.copytree(store, tmp_path / "before")
    assert json.loads(featshard("info", store, "--json").stdout)["groups"]["regions"]["images"] == 4
    assert "all intact" in featshard("verify", store).stdout
    min(store.rglob("*.lmdb")).unlink()
    assert "photos/1.jpg" in featshard("verify", store, status=1).stdout
    assert "photos/1.jpg lost its" in featshard("repair", store, "--give-up", status=3).stderr
    assert "After: 6 records" in featshard("vacuum", store).stdout
    compared = featshard("diff", before, store).stdout
    assert "cosine: mean 1.0000" in compared
    assert f"missing from {store}: 2" in compared


def test_show_draws_the_box_where_it_is(photos, compact_store, tmp_path):
    featshard("show", compact_store, "coffee", "-o", tmp_path / "out.png", "--labels", 1)
    _, y1, x2, y2 = FeatureStore.open(compact_store).get("coffee", "regions")["boxes"][0] * 1000 / 600
    right_edge = np.asarray(Image.open(tmp_path / "out.png"))[int(y1) + 25 : int(y2) - 2, int(x2)]
    assert (right_edge == (255, 102, 102)).all(axis=1).mean() > 0.9
    assert "is the original" in featshard("show", compact_store, "coffee", "-o", photos / "coffee.png", status=1).stderr
    wrong = ["--original", photos / "chelsea.png", "-o", tmp_path / "out.png"]
    assert "not the file" in featshard("show", compact_store, "coffee", *wrong, status=1).stderr
