"""Per-image statistics that add up to a corpus score, and so can be resampled for the bootstrap."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from featshard.captioner.metrics.ngrams import Floats


@dataclass(frozen=True)
class Tally:
    rows: Floats  # (images, statistics)
    scores: Callable[[Floats], dict[str, Floats]]  # sums of rows, (sets, statistics) -> name: (sets,)
    per_image: dict[str, Floats] = field(default_factory=dict)

    @classmethod
    def of_mean(cls, name: str, values: Floats) -> Self:
        rows = np.column_stack([values, np.ones_like(values)])
        return cls(rows, lambda totals: {name: totals[:, 0] / totals[:, 1]}, {name: values})


def score_with_resamples(tallies: Sequence[Tally], resamples: int, seed: int) -> dict[str, Floats]:
    """Each score on the whole set, followed by its value on each resample of the images.

    The draws depend only on the seed and the number of images, so two systems' resamples are paired.
    """
    rows = np.hstack([tally.rows for tally in tallies])
    images = len(rows)
    generator = np.random.default_rng(seed)
    totals = np.empty((1 + resamples, rows.shape[1]))
    totals[0] = rows.sum(axis=0)
    for resampled in totals[1:]:
        resampled[:] = np.bincount(generator.integers(images, size=images), minlength=images) @ rows
    boundaries = np.cumsum([tally.rows.shape[1] for tally in tallies])[:-1]
    scores: dict[str, Floats] = {}
    for tally, columns in zip(tallies, np.split(totals, boundaries, axis=1), strict=True):
        scores |= tally.scores(columns)
    return scores
