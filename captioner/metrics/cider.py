"""CIDEr-D (Vedantam, Zitnick and Parikh, 2015), both as a metric and as the training reward."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from featshard.captioner.metrics.ngrams import MAX_ORDER, Floats, Ints, Overlap, ReferenceNgrams

_LENGTH_SIGMA = 6.0
_SCALE = 10.0


class CiderD:
    """Document frequencies come from all the images of `references`."""

    def __init__(self, references: ReferenceNgrams) -> None:
        self._references = references
        images = len(references.per_image)
        self._weight_by_frequency = np.log(images / np.arange(images + 1).clip(min=1))
        self._inverse_norms = [
            self._inverse_norm(reference, count, frequency, len(references.lengths))
            for reference, count, frequency in references.counts()
        ]

    def scores(self, overlaps: Sequence[Overlap], lengths: Ints, images: Ints) -> Floats:
        total = np.zeros(len(images))
        for overlap, inverse_norms in zip(overlaps, self._inverse_norms, strict=True):
            candidate = overlap.candidate[overlap.shared]
            weight = self._weight_by_frequency[overlap.document_frequency[overlap.shared]]
            clipped = np.minimum(overlap.count[overlap.shared], overlap.reference_count)
            length_gap = lengths[candidate] - self._references.lengths[overlap.reference]
            penalty = np.exp(-0.5 * (length_gap / _LENGTH_SIGMA) ** 2)
            terms = clipped * overlap.reference_count * weight**2 * inverse_norms[overlap.reference] * penalty
            total += np.bincount(candidate, terms, len(images)) * self._inverse_norm(
                overlap.candidate, overlap.count, overlap.document_frequency, len(images)
            )
        return total * (_SCALE / MAX_ORDER) / self._references.per_image[images]

    def _inverse_norm(
        self, sentence: Ints, count: NDArray[np.integer], frequency: NDArray[np.integer], sentences: int
    ) -> Floats:
        squares = np.bincount(sentence, (count * self._weight_by_frequency[frequency]) ** 2, sentences)
        inverse: Floats = np.divide(1.0, np.sqrt(squares), out=np.zeros(sentences), where=squares > 0)
        return inverse
