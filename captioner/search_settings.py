"""How captions are searched for. Needs no torch."""

import msgspec

from featshard.store.errors import FeatshardError

MOST_BEAMS = 100
MOST_WORDS = 100


class SearchSettings(msgspec.Struct, frozen=True, kw_only=True):
    beam: int = 3  # 1 is greedy search
    nucleus: float | None = None  # sample instead, from the likeliest words that hold this much probability
    n_best: int = 1
    length_penalty: float = 0.0  # ranks by log probability / tokens ** this
    no_repeat: int = 0  # no run of this many words occurs twice
    max_words: int = 20
    seed: int = 0

    def __post_init__(self) -> None:
        rules = {
            f"--beam must lie between 1 and {MOST_BEAMS}": 1 <= self.beam <= MOST_BEAMS,
            f"--n-best must lie between 1 and {MOST_BEAMS}": 1 <= self.n_best <= MOST_BEAMS,
            "--n-best needs a --beam at least as large": self.nucleus is not None or self.n_best <= self.beam,
            "--nucleus must be above 0 and at most 1": self.nucleus is None or 0 < self.nucleus <= 1,
            "--length-penalty must lie between 0 and 5": 0 <= self.length_penalty <= 5,
            "--no-repeat cannot be negative": self.no_repeat >= 0,
            f"--max-words must lie between 1 and {MOST_WORDS}": 1 <= self.max_words <= MOST_WORDS,
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise FeatshardError(f"{broken[0]}.")
