import sys

import pytest

from featshard.captioner.metrics import Settings, compare, evaluate
from featshard.store.errors import FeatshardError

RESULTS = {"a": "A dog.", "b": "", "c": "A cow."}
REFERENCES = {"a": ["A brown dog."], "b": ["A cat."], "c": ["A hen."]}


def run(metric):
    return evaluate(RESULTS, REFERENCES, Settings((metric,)))


@pytest.fixture
def fake_java(tmp_path, monkeypatch):
    def install(source):
        program = tmp_path / "java"
        program.write_text(f"#!{sys.executable}\nimport json, sys\n{source}")
        program.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))

    return install


@pytest.fixture
def spice_library(tmp_path, monkeypatch):
    monkeypatch.setattr("featshard.captioner.metrics.spice.toolkit_folder", lambda metric: tmp_path)
    (tmp_path / "lib").mkdir()
    return tmp_path / "lib"


def test_meteor_matches_the_recorded_score(java, coco_sample):
    results, references, expected = coco_sample
    empty = dict.fromkeys(results, "")
    comparison = compare(results, empty, references, Settings(("meteor",), resamples=100))
    assert comparison.first.scores["METEOR"] == pytest.approx(expected["corpus"]["METEOR"], abs=1e-9)
    low, high = comparison.first.intervals["METEOR"]
    assert low < expected["corpus"]["METEOR"] < high
    assert comparison.second.scores["METEOR"] == 0


@pytest.mark.parametrize("metric", ["meteor", "spice"])
def test_without_java(toolkit, monkeypatch, tmp_path, metric):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(FeatshardError, match=f"{metric.upper()} needs Java"):
        run(metric)


def test_without_pycocoevalcap(monkeypatch):
    monkeypatch.setitem(sys.modules, "pycocoevalcap", None)
    with pytest.raises(FeatshardError, match="pip install pycocoevalcap"):
        run("meteor")


def test_a_java_failure_is_passed_on(toolkit, fake_java):
    fake_java("sys.exit('Could not reserve enough space')")
    with pytest.raises(FeatshardError, match="METEOR's Java program failed: Could not reserve"):
        run("meteor")


def test_spice_without_corenlp(fake_java, spice_library):
    fake_java("")
    with pytest.raises(FeatshardError, match="SPICE needs Stanford CoreNLP"):
        run("spice")


def test_scores_of_a_stand_in_for_spice_reach_their_images(fake_java, spice_library):
    for suffix in (".jar", "-models.jar"):
        (spice_library / f"stanford-corenlp-3.6.0{suffix}").touch()
    fake_java(
        "out = sys.argv.index('-out')\n"
        "items = json.load(open(sys.argv[out - 1]))[::-1]\n"
        "for item in items: item['scores'] = {'All': {'f': 0.6 if item['test'] == 'a dog' else None}}\n"
        "with open(sys.argv[out + 1], 'w') as file: json.dump(items, file)\n"
    )
    assert run("spice").per_image["SPICE"].tolist() == [0.6, 0, 0]
