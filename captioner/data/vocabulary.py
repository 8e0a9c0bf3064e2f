"""Words and their token ids."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Final, Self

USUAL_MIN_COUNT = 5
# Flickr8k's 30,000 training captions lose 2.6% of their words to the usual count. Smaller sets may lose as much.
_CAPTIONS_FOR_USUAL_COUNT = 25_000
_MOST_UNKNOWN = 0.03
_SPECIAL_TOKENS = ("<pad>", "<start>", "<end>", "<unk>")


def fitted_min_count(counts: Counter[str], captions: int) -> int:
    """The usual count or, for a small data set, the highest that turns few of its words into the unknown token."""
    if captions >= _CAPTIONS_FOR_USUAL_COUNT:
        return USUAL_MIN_COUNT
    allowed = _MOST_UNKNOWN * counts.total()
    return max(
        least
        for least in range(1, USUAL_MIN_COUNT + 1)
        if sum(count for count in counts.values() if count < least) <= allowed
    )


class Vocabulary:
    """Four special tokens, then `words`. `Vocabulary(vocabulary.words)` restores a saved one."""

    PAD: Final = 0
    START: Final = 1
    END: Final = 2
    UNKNOWN: Final = 3

    def __init__(self, words: Iterable[str]) -> None:
        self.words = tuple(words)
        self.tokens = _SPECIAL_TOKENS + self.words
        self.ids: Mapping[str, int] = {word: token_id for token_id, word in enumerate(self.words, len(_SPECIAL_TOKENS))}
        if len(self.ids) != len(self.words):
            raise ValueError("a vocabulary's words must be distinct")

    @classmethod
    def from_counts(cls, counts: Counter[str], min_count: int = USUAL_MIN_COUNT) -> Self:
        """Most frequent first. Ties are alphabetical, so ids do not depend on a file's order."""
        frequent = [word for word, count in counts.items() if count >= min_count]
        return cls(sorted(frequent, key=lambda word: (-counts[word], word)))

    def __len__(self) -> int:
        return len(self.tokens)

    def encode(self, words: Iterable[str]) -> list[int]:
        """One id for each word, with no start or end token."""
        return [self.ids.get(word, self.UNKNOWN) for word in words]

    def decode(self, token_ids: Iterable[int]) -> str:
        """The text up to the first end token."""
        words = []
        for token_id in token_ids:
            if token_id == self.END:
                break
            if token_id not in (self.PAD, self.START):
                words.append(self.tokens[token_id])
        return " ".join(words)
