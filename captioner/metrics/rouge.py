"""ROUGE-L (Lin, 2004) with the best precision and the best recall over an image's references."""

from collections.abc import Sequence

_RECALL_WEIGHT = 1.2**2


def rouge_l(candidate: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    positions: dict[str, int] = {}
    for index, token in enumerate(candidate):
        positions[token] = positions.get(token, 0) | 1 << index
    every_position = (1 << len(candidate)) - 1
    longest, recall = 0, 0.0
    for reference in references:
        # A row of the longest-common-subsequence table as one integer: a zero bit is a step up.
        row = every_position
        for occurrences in filter(None, map(positions.get, reference)):
            matches = row & occurrences
            row = (row + matches) | (row - matches)
        if common := len(candidate) - (row & every_position).bit_count():
            longest = max(longest, common)
            recall = max(recall, common / len(reference))
    if not longest:
        return 0.0
    precision = longest / len(candidate)
    return (1 + _RECALL_WEIGHT) * precision * recall / (recall + _RECALL_WEIGHT * precision)
