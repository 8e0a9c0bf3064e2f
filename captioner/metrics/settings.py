"""The choices that change an evaluation's numbers."""

from dataclasses import dataclass
from typing import Literal

from featshard.store.errors import FeatshardError

METRICS = ("bleu", "rouge", "cider", "meteor", "spice")
MAX_RESAMPLES = 100_000


@dataclass(frozen=True)
class Settings:
    metrics: tuple[str, ...] = ("bleu", "rouge", "cider")
    # Whose references give CIDEr its document frequencies. The COCO toolkit takes the scored images'.
    frequencies: Literal["scored", "all"] = "scored"
    resamples: int = 1000
    seed: int = 0

    def __post_init__(self) -> None:
        if unknown := [name for name in self.metrics if name not in METRICS]:
            raise FeatshardError(f"There is no metric {unknown[0]!r}. Choose from {', '.join(METRICS)}.")
        if not self.metrics:
            raise FeatshardError(f"Name at least one metric of {', '.join(METRICS)}.")
        if not 0 <= self.resamples <= MAX_RESAMPLES:
            raise FeatshardError(f"The number of resamples must lie between 0 and {MAX_RESAMPLES:,}.")
