from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from benchmarks.metrics import toolkit_scores
from featshard.captioner.data import read_caption_file
from featshard.captioner.metrics import Settings, compare, evaluate
from featshard.store.errors import FeatshardError
from tests.support.shared_data import shared

REFERENCES = {
    "dog": ["A brown dog runs on the grass.", "The dog is running."],
    "cat": ["A cat sleeps on a red sofa."],
    "bus": ["Two buses wait at a stop."],
}


def test_recorded_toolkit_scores(coco_sample):
    results, references, expected = coco_sample
    report = evaluate(results, references)
    assert len(report.scores) == 6
    assert report.scores == pytest.approx({name: expected["corpus"][name] for name in report.scores}, abs=1e-9)
    per_image = [expected["CIDEr_per_image"][str(int(Path(image).stem))] for image in report.images]
    np.testing.assert_allclose(report.per_image["CIDEr"], per_image, rtol=0, atol=1e-9)
    assert report.warnings == ()


def test_the_toolkit_agrees_on_flickr8k(java):
    references = read_caption_file(shared("data/flickr8k/Flickr8k.token.txt")).references()
    results = {image: captions.pop() for image, captions in islice(references.items(), 1000)}
    assert evaluate(results, references).scores == pytest.approx(toolkit_scores(results, references), abs=1e-9)


def sentences(min_size):
    return st.lists(st.sampled_from("abcd"), min_size=min_size, max_size=70).map(" ".join)


@settings(derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(sentences(0), st.lists(sentences(1), min_size=1, max_size=3)), min_size=1, max_size=5))
def test_the_toolkit_agrees_on_repetitive_short_and_empty_captions(toolkit, monkeypatch, images):
    monkeypatch.setattr("benchmarks.metrics.toolkit_tokens", dict)  # already tokenized: spares Java
    results = {str(index): candidate for index, (candidate, _) in enumerate(images)}
    references = {str(index): captions for index, (_, captions) in enumerate(images)}
    report = evaluate(results, references, Settings(resamples=0))
    assert report.scores == pytest.approx(toolkit_scores(results, references), abs=1e-9)


def test_the_interval_of_a_mean_agrees_with_its_standard_error(coco_sample):
    report = evaluate(*coco_sample[:2])
    cider = report.per_image["CIDEr"]
    margin = 1.96 * cider.std() / np.sqrt(len(cider))
    assert report.intervals["CIDEr"] == pytest.approx((cider.mean() - margin, cider.mean() + margin), abs=margin / 8)
    assert all(low < report.scores[name] < high for name, (low, high) in report.intervals.items())


def test_pairing_finds_a_small_steady_difference(coco_sample):
    results, references, _ = coco_sample
    worse = results | dict.fromkeys(islice(results, 30), "")
    comparison = compare(results, worse, references)
    assert comparison.second.intervals["CIDEr"].high > comparison.first.scores["CIDEr"]
    difference = comparison.differences["CIDEr"]
    assert difference.interval.low < difference.value < difference.interval.high < 0
    assert difference.p_value < 0.01
    assert comparison.second.summary() == evaluate(worse, references).summary()


def test_a_system_does_not_differ_from_itself():
    results = {"dog": "a dog", "cat": "a cat"}
    assert set(compare(results, results, REFERENCES).differences.values()) == {(0, (0, 0), 1)}


def test_empty_captions_score_zero_and_bad_endings_are_counted():
    report = evaluate({"bus": " . ", "cat": "A cat with a.", "dog": "A dog."}, REFERENCES)
    assert (report.per_image["CIDEr"][0], report.per_image["ROUGE-L"][0]) == (0, 0)
    assert (report.empty_captions, report.bad_endings) == (1, 1 / 3)
    assert set(evaluate(dict.fromkeys(REFERENCES, ""), REFERENCES).scores.values()) == {0}


def test_one_image_is_too_few_unless_frequencies_come_from_all():
    results = {"cat": REFERENCES["cat"][0]}
    alone = evaluate(results, REFERENCES)
    assert alone.scores["CIDEr"] == 0
    assert "too small for CIDEr" in alone.warnings[0]
    assert evaluate(results, REFERENCES, Settings(frequencies="all")).scores["CIDEr"] == pytest.approx(10)


def test_the_signature_follows_references_and_settings_but_not_order():
    results = {"dog": "a dog", "cat": "a cat"}
    report = evaluate(results, REFERENCES)
    reordered = {image: captions[::-1] for image, captions in reversed(REFERENCES.items())}
    assert evaluate(dict(reversed(results.items())), reordered).signature == report.signature
    assert evaluate(results, REFERENCES | {"cat": ["A lion."]}).signature != report.signature
    assert evaluate(results, REFERENCES, Settings(frequencies="all")).signature != report.signature


def test_results_that_cannot_be_scored():
    with pytest.raises(FeatshardError, match="no reference captions for 'cow'"):
        evaluate({"cow": "a cow"}, REFERENCES)
    with pytest.raises(FeatshardError, match="no results"):
        evaluate({}, REFERENCES)
    with pytest.raises(FeatshardError, match="Only one of them has 'cat'"):
        compare({"dog": "a"}, {"dog": "a", "cat": "a"}, REFERENCES)
    with pytest.raises(TypeError, match="list of captions"):
        evaluate({"dog": "a dog"}, {"dog": "a dog"})
