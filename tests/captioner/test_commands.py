import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from featshard.cli.main import main
from tests.support.stores import add

REFERENCES = {
    "images": [{"id": number, "file_name": f"COCO_val2014_{number:012}.jpg"} for number in (7, 8, 9)],
    "annotations": [
        {"image_id": 7, "caption": "A dog runs in the park."},
        {"image_id": 8, "caption": "-5 degrees on a sign."},
        {"image_id": 9, "caption": "Two buses."},
    ],
}
PERFECT = {
    "a.json": [
        {"image_id": 7, "caption": "a dog runs in the park"},
        {"image_id": 8, "caption": "-5 degrees on a sign"},
    ],
    "a.jsonl": '{"image": "val2017/000000000007.jpg", "caption": "a dog runs in the park", "score": -1.5}\n'
    '{"image": "val2017/000000000008.jpg", "caption": "-5 degrees on a sign", "score": -2}\n',
    "a.csv": "image,caption,score\r\nval2017/000000000007.jpg,a dog runs in the park,-1.5\r\n"
    "val2017/000000000008.jpg,'-5 degrees on a sign,-2\r\n",
}
CAPTIONS = "image,caption,split\na,A dog runs,train\na,a dog,train\nb,A cat,val\n"


def featshard(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def evaluate(write):
    return lambda *arguments: featshard("evaluate", *arguments, "--references", write("refs.json", REFERENCES))


@pytest.mark.parametrize("name", PERFECT)
def test_every_result_format_scores_a_subset(evaluate, write, name):
    result = evaluate(write(name, PERFECT[name]), "--json")
    summary = json.loads(result.stdout)
    assert [summary[key] for key in ("BLEU-4", "ROUGE-L", "CIDEr", "images")] == pytest.approx([1, 1, 10, 2])
    assert "too small for CIDEr" in result.stderr


def test_only_the_metrics_asked_for_are_printed(evaluate, write):
    path = write("a.json", PERFECT["a.json"])
    output = evaluate(path, "--metrics", "Rouge").output
    assert "ROUGE-L 1.0000 1.0000 to 1.0000" in " ".join(output.split())
    assert "CIDEr" not in output
    assert evaluate(path, "--metrics", "blue").exit_code == 2


def test_two_files_are_compared(evaluate, write):
    files = write("a.csv", PERFECT["a.csv"]), write("b.csv", "image,caption\n7,\n8,\n")
    summary = json.loads(evaluate(*files, "--json").stdout)
    assert summary["differences"]["ROUGE-L"]["value"] == -1
    assert summary["second"]["empty_captions"] == 2
    assert "ROUGE-L 1.0000 0.0000 -1.0000" in " ".join(evaluate(*files).stdout.split())


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("7,a\n7,b", "duplicate results: image '7' has 2 captions"),
        ("7,a\nval/000000000007.jpg,b", "duplicate results: '7' and 'val/000000000007.jpg'"),
        ("7,a\n[bold]1,b", "1 unknown image of 2: '[bold]1'"),
    ],
)
def test_duplicate_and_unknown_ids_are_errors(evaluate, write, rows, message):
    result = evaluate(write("a.csv", f"image,caption\n{rows}\n"))
    assert result.exit_code == 1
    assert message in result.stderr


@pytest.mark.parametrize(("key", "value"), [("image_id", 1), ("image", "2"), ("image_id", "photos/2.jpg")])
def test_an_image_id_is_the_references_id_and_an_image_is_a_name(write, key, value):
    references = write("refs.csv", "image_id,file_name,caption\n0,1.jpg,dog\n1,2.jpg,cat\n2,3.jpg,cow\n")
    results = write("a.json", [{key: value, "caption": "cat"}])
    assert json.loads(featshard("evaluate", results, "--references", references, "--json").stdout)["ROUGE-L"] == 1


def test_references_that_spell_one_image_in_two_ways_are_refused(write):
    references = write("refs.csv", "image,caption\na.jpg,dog\nA.JPG,puppy\n")
    result = featshard("evaluate", write("a.csv", "image,caption\na.jpg,dog\n"), "--references", references)
    assert "'a.jpg', 'A.JPG' may be one image" in result.stderr


def test_dataset_statistics(write, tmp_path):
    arguments = "dataset", "--captions", write("a.csv", CAPTIONS), "--min-count", 2
    result = featshard(*arguments, "--json", "--plot", tmp_path / "lengths.png")
    statistics = json.loads(result.stdout)
    assert statistics["splits"]["train"] == {
        "images": 1,
        "captions": 2,
        "mean_length": 2.5,
        "unknown_share": 0.2,
        "lengths": {"2": 1, "3": 1},
    }
    assert (statistics["vocabulary"], statistics["top_words"]) == (2, {"a": 2, "dog": 2, "runs": 1})
    assert result.stderr == "Splits come from the caption file.\nThe test split is empty.\n"
    assert (tmp_path / "lengths.png").read_bytes().startswith(b"\x89PNG")
    assert "val 1 1 2.0 50.0%" in " ".join(featshard(*arguments).stdout.split())
    assert "must end in" in featshard(*arguments, "--plot", tmp_path / "lengths.csv").stderr


def test_dataset_counts_only_the_images_of_a_store(write, tmp_path):
    store = add(tmp_path / "photos.store", {"photos/a.jpg": 1, "photos/other.jpg": 2})
    arguments = "dataset", "--captions", write("a.csv", CAPTIONS), "--store", store, "--json"
    assert "1 of 2 images are not in the store" in featshard(*arguments).stderr
    left_out = json.loads(featshard(*arguments, "--allow-unmatched").stdout)["left_out"]
    assert (left_out["captions_without_image"], left_out["images_without_captions"]) == (1, 1)


def test_captions_and_metrics_load_no_heavy_library():
    program = "import sys, featshard.captioner.metrics; print({'torch', 'ray', 'matplotlib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"


def test_a_plot_replaces_only_its_own_earlier_self(write):
    photograph = write("a.png", "mine")
    arguments = "dataset", "--captions", write("a.csv", CAPTIONS), "--plot", photograph
    assert "--overwrite" in featshard(*arguments).stderr
    assert photograph.read_text() == "mine"
    assert [featshard(*arguments, *more).exit_code for more in (["--overwrite"], [])] == [0, 0]
