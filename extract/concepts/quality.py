"""How well scores for words agree with the words that captions use."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from featshard.extract.concepts.recipe import NOUN

TOP_NOUNS = 5


@dataclass(frozen=True)
class Quality:
    average_precision: dict[str, float]  # by part of speech, and "all": the mean over words that occur
    top_nouns_precision: float


def measure_quality(scores: NDArray[Any], present: NDArray[np.bool_], parts_of_speech: Sequence[str]) -> Quality:
    """Both arrays are (images, words)."""
    parts, occurs = np.array(parts_of_speech), present.any(axis=0)
    precisions = np.array([average_precision(scores[:, word], present[:, word]) for word in np.flatnonzero(occurs)])
    by_part = {part: float(precisions[parts[occurs] == part].mean()) for part in dict.fromkeys(parts[occurs].tolist())}
    top = (-scores[:, parts == NOUN]).argsort(axis=1, kind="stable")[:, :TOP_NOUNS]
    hits = np.take_along_axis(present[:, parts == NOUN], top, axis=1)
    return Quality(by_part | {"all": _mean(precisions)}, _mean(hits))


def average_precision(scores: NDArray[Any], present: NDArray[np.bool_]) -> float:
    """Tied images enter together, so a constant score gives the word's frequency."""
    ranked, hits = np.sort(scores), np.sort(scores[present])
    return float(np.mean((len(hits) - hits.searchsorted(hits)) / (len(ranked) - ranked.searchsorted(hits))))


def _mean(values: NDArray[Any]) -> float:
    return float(values.mean()) if values.size else 0.0
