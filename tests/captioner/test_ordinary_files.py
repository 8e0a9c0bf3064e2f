"""Layouts that people have published, each with its right value."""

import json
import os

import pytest

from tests.captioner.test_commands import featshard
from tests.support.shared_data import shared
from tests.support.stores import add


@pytest.mark.parametrize(
    ("folder", "results", "references", "metric", "score"),
    [
        ("csv-list-in-cell", "results.jsonl", "references.csv", "CIDEr", 2.3568),
        ("jsonl-token-list", "results.jsonl", "captions.jsonl", "BLEU-4", 1),
        ("vizwiz-flagged-captions", "results.json", "val.json", "CIDEr", 2.4214),
        ("curly-apostrophe", "results.json", "references.json", "CIDEr", 8.25),
        ("json-id-to-captions", "res.json", "gts.json", "CIDEr", 3.3969),
    ],
)
def test_scores(folder, results, references, metric, score):
    folder = shared(f"faults/{folder}")
    result = featshard("evaluate", folder / results, "--references", folder / references, "--json")
    assert json.loads(result.stdout)[metric] == pytest.approx(score, abs=5e-3 if score == 8.25 else 5e-5)
    assert ("flagged" in result.stderr) == ("flagged" in folder.name)


@pytest.mark.parametrize(
    ("path", "images", "captions"),
    [
        ("sidecar-txt/00000", 2, 2),
        ("tsv-open-clip-title/train.csv", 5, 5),
        ("token-file-space-flickr8kcn/captions.txt", 3, 15),
        ("json-textcaps/val.json", 2, 10),
        ("json-iu-xray-splits/annotation.json", 12, 12),
    ],
)
def test_counts(path, images, captions):
    statistics = json.loads(featshard("dataset", "--captions", shared(f"faults/{path}"), "--json").stdout)
    splits = statistics["splits"].values()
    assert (sum(each["images"] for each in splits), sum(each["captions"] for each in splits)) == (images, captions)
    if "splits" in path:
        assert (statistics["split_source"], [each["images"] for each in splits]) == ("file", [4, 4, 4])


def test_a_metadata_file_names_the_images_beside_it(tmp_path):
    folder = shared("faults/hf-imagefolder-splits")
    ids = sorted(os.path.relpath(path, folder) for path in folder.rglob("*.jpg"))
    store = add(tmp_path / "store", {image: seed for seed, image in enumerate(ids)})
    result = featshard("dataset", "--captions", folder / "ds/train/metadata.jsonl", "--store", store)
    assert "without captions: 2 left out ('ds/test/0000.jpg', 'ds/test/0001.jpg')" in result.stderr
