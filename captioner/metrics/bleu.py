"""Corpus BLEU-1 to BLEU-4 (Papineni et al., 2002), with the closest reference length."""

from collections.abc import Sequence

import numpy as np

from featshard.captioner.metrics.ngrams import (
    MAX_ORDER,
    Floats,
    Ints,
    Overlap,
    ReferenceNgrams,
    expand_ranges,
)
from featshard.captioner.metrics.tally import Tally

# The COCO toolkit's guards against 0/0. They show in the score of a set with no matching 4-gram.
_NUMERATOR_GUARD = 1e-15
_DENOMINATOR_GUARD = 1e-9


def bleu_tally(references: ReferenceNgrams, overlaps: Sequence[Overlap], lengths: Ints, images: Ints) -> Tally:
    matched = [_clipped_matches(overlap, len(images)) for overlap in overlaps]
    proposed = [(lengths - order).clip(min=0) for order in range(MAX_ORDER)]
    rows = np.column_stack([*matched, *proposed, _closest_lengths(references, lengths, images)])
    return Tally(rows, _scores)


def _clipped_matches(overlap: Overlap, candidates: int) -> Floats:
    allowed = np.zeros_like(overlap.count)
    np.maximum.at(allowed, overlap.shared, overlap.reference_count)
    return np.bincount(overlap.candidate, np.minimum(overlap.count, allowed), candidates).astype(np.float64)


def _closest_lengths(references: ReferenceNgrams, lengths: Ints, images: Ints) -> Ints:
    """The shorter reference wins a tie."""
    per_candidate = references.per_image[images]
    candidate, reference = expand_ranges(references.first[images], per_candidate)
    choices = references.lengths[reference]
    order = np.lexsort((choices, np.abs(choices - lengths[candidate]), candidate))
    closest: Ints = choices[order[np.cumsum(per_candidate) - per_candidate]]
    return closest


def _scores(totals: Floats) -> dict[str, Floats]:
    matched, proposed, reference_length = np.split(totals, [MAX_ORDER, 2 * MAX_ORDER], axis=1)
    precisions = (matched + _NUMERATOR_GUARD) / (proposed + _DENOMINATOR_GUARD)
    shortfall = (reference_length + _DENOMINATOR_GUARD) / (proposed[:, :1] + _NUMERATOR_GUARD)
    orders = np.arange(1, MAX_ORDER + 1)
    scores = precisions.cumprod(axis=1) ** (1 / orders) * np.exp(1 - shortfall.clip(min=1))
    return {f"BLEU-{order}": scores[:, order - 1] for order in orders}
