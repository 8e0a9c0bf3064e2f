"""Words and their token ids."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Final, Self

USUAL_MIN_COUNT = 5
_MOST_UNKNOWN = 0.03  # Flickr8k's training captions lose 2.6% of their words to the usual count
_MOST_WORDS = 50_000  # beyond which rare words cost more memory and time than they give
_SPECIAL_TOKENS = ("<pad>", "<start>", "<end>", "<unk>")


def fitted_min_count(counts: Counter[str]) -> int:
    """The usual count, lowered while it turns many words into the unknown token: in a small data set, or in a
    language with many forms of each word."""
    least = USUAL_MIN_COUNT
    while _unknown_share(counts, least) > _MOST_UNKNOWN and sum(n >= least - 1 for n in counts.values()) <= _MOST_WORDS:
        least -= 1
    return least


def _unknown_share(counts: Counter[str], min_count: int) -> float:
    return sum(count for count in counts.values() if count < min_count) / (counts.total() or 1)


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
