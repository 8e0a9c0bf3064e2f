"""What an evaluation returns."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from featshard.captioner.metrics.ngrams import Floats


class Interval(NamedTuple):
    """The middle 95% of the bootstrap's values."""

    low: float
    high: float

    @classmethod
    def of(cls, resampled: Floats) -> Self:
        return cls(*np.percentile(resampled, [2.5, 97.5]).tolist())


@dataclass(frozen=True)
class Report:
    images: tuple[str, ...]
    scores: dict[str, float]
    intervals: dict[str, Interval]  # empty without resamples
    per_image: dict[str, Floats]  # the metrics that are means over `images`
    bad_endings: float
    empty_captions: int
    signature: str
    warnings: tuple[str, ...]

    def summary(self) -> dict[str, object]:
        return {
            **self.scores,
            "images": len(self.images),
            "intervals": self.intervals,
            "bad_endings": self.bad_endings,
            "empty_captions": self.empty_captions,
            "signature": self.signature,
            "warnings": self.warnings,
        }


class Difference(NamedTuple):
    """The second system's score minus the first's."""

    value: float
    interval: Interval
    p_value: float

    @classmethod
    def of(cls, value: float, resampled: Floats) -> Self:
        # Centred on zero, the resampled differences show what chance alone would give.
        as_extreme = np.count_nonzero(np.abs(resampled - value) >= abs(value))
        return cls(value, Interval.of(resampled), (int(as_extreme) + 1) / (len(resampled) + 1))


@dataclass(frozen=True)
class Comparison:
    first: Report
    second: Report
    differences: dict[str, Difference]

    def summary(self) -> dict[str, object]:
        differences = {name: difference._asdict() for name, difference in self.differences.items()}
        return {**self.first.summary(), "second": self.second.summary(), "differences": differences}
