import json
import shutil
from pathlib import Path

from featshard.store.snapshot import Failure
from featshard.store.writer import open_writer
from tests.support.photos import featshard
from tests.support.stores import add, numbered

FIXTURE = Path(__file__).parents[1] / "fixtures/format-1"


def test_a_store_fits_on_a_screen_and_verbose_adds_the_recipes(tmp_path):
    store = add(tmp_path / "store", numbered(0, 4), {f"folder{seed}/a.jpg": seed for seed in range(4, 40)})
    with open_writer(store) as writer:
        writer.publish(failures=[Failure(f"{n}.jpg", f"/{n}.jpg", "the file is empty") for n in range(50)])
    lines = featshard("info", store).stdout.splitlines()
    assert [line.split()[:3] for line in lines[1:3]] == [["regions", "40", "images"], ["grid", "40", "images"]]
    assert len(lines) < 10
    assert "failed: 50" in lines
    assert "generated" not in "".join(lines)
    assert "detector.model  generated" in featshard("info", store, "--verbose").stdout


def test_json_keeps_its_released_keys():
    found = json.loads(featshard("info", FIXTURE / "store", "--json").stdout)
    assert found.keys() >= {"path", "format", "images", "bytes", "sources", "groups", "other_versions", "failures"}
    of_group = {"version", "images", "shards", "bytes", "fields", "records_by_precision", "models", "recipe"}
    assert found["groups"]["regions"].keys() >= of_group


def test_a_run_is_described_without_torch(tmp_path):
    result = featshard("info", FIXTURE / "run", "--verbose", PYTHONPROFILEIMPORTTIME="1")
    assert {"numpy", "torch"} & {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()} == {"numpy"}
    for text in ("a run of cfg", "18 train, 9 val", "28 of up to 40 cross-entropy", "model.hidden"):
        assert text in result.stdout
    history = map(json.loads, (FIXTURE / "run/metrics.jsonl").read_text().splitlines())
    found = json.loads(featshard("info", FIXTURE / "run", "--json").stdout)
    assert found["best"]["cider"] == max(epoch["cider"] for epoch in history)
    shutil.copy(FIXTURE / "run/run.json", tmp_path)
    assert "no weights yet" in featshard("info", tmp_path).stdout
    (tmp_path / "metrics.jsonl").write_text("{")
    assert "metrics.jsonl is damaged" in featshard("info", tmp_path, status=1).stderr
