from collections import Counter

import numpy as np
import pytest

from featshard.captioner.data import Vocabulary
from featshard.captioner.metrics import CiderReward
from featshard.store.errors import FeatshardError

REFERENCES = [
    [("a", "dog", "with", "a", "ball"), ("a", "dog", "runs")],
    [("a", "cat", "with", "a", "rare", "hat")],
    [("two", "birds", "fly", "away")],
]
VOCABULARY = Vocabulary(["a", "dog", "with", "ball", "runs", "cat", "hat", "two", "birds", "fly", "away"])
END, PAD = Vocabulary.END, Vocabulary.PAD


def reward(text, image, after=(END,)):
    return CiderReward(REFERENCES, VOCABULARY)([[*VOCABULARY.encode(text.split()), *after]], [image]).item()


def test_it_equals_the_toolkit_with_an_end_token_on_every_sentence(toolkit):
    from pycocoevalcap.cider.cider import Cider

    generator = np.random.default_rng(0)
    words = [f"w{index}" for index in range(12)]

    def sentence():
        return generator.choice(words, generator.integers(1, 9)).tolist()

    references = [[sentence() for _ in range(generator.integers(1, 6))] for _ in range(40)]
    vocabulary = Vocabulary.from_counts(Counter(words[:9]), min_count=1)
    samples = np.full((40, 10), END)
    for row in samples:
        ids = vocabulary.encode(sentence())
        row[: len(ids)] = ids
    _, expected = Cider().compute_score(
        {index: [" ".join([*caption, "END"]) for caption in image] for index, image in enumerate(references)},
        {index: [f"{vocabulary.decode(row)} END"] for index, row in enumerate(samples)},
    )
    batch = np.array([7, 7, 39, 0, 21])  # frequencies come from every image, not from the batch
    assert expected[batch].min() > 0
    np.testing.assert_allclose(CiderReward(references, vocabulary)(samples[batch], batch), expected[batch])


def test_the_end_token_counts():
    assert reward("two birds fly away", 2) == pytest.approx(10)
    assert reward("two birds fly away", 2, after=()) < 9
    assert reward("a dog with a", 0) < reward("a dog with a", 0, after=())


def test_whatever_follows_the_end_is_ignored():
    assert reward("a dog", 0) == reward("a dog", 0, after=(END, 5, END, PAD))
    assert reward("a dog", 0, after=()) == reward("a dog", 0, after=(PAD, PAD))
    assert reward("", 0) == reward("", 0, after=(PAD,)) == 0


def test_the_unknown_token_matches_no_rare_word():
    assert reward("rare", 1) == 0


def test_misuse():
    with pytest.raises(FeatshardError, match="at least two training images"):
        CiderReward(REFERENCES[:1], VOCABULARY)
    with pytest.raises(ValueError, match="expected"):
        CiderReward(REFERENCES, VOCABULARY)([[4, END]], [0, 1])
