"""N-gram counts of the references, and their overlap with candidates, for BLEU and CIDEr-D.

Sentences lie end to end in one array. An n-gram's id is the rank of the pair (id of its first n-1
tokens, last token), so ids are exact for any vocabulary and every step is a sort or a search.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Self

import numpy as np
from numpy.typing import NDArray

MAX_ORDER = 4

type Ints = NDArray[np.int64]
type Floats = NDArray[np.float64]

_LOW_BITS = 32


@dataclass(frozen=True)
class Sentences:
    tokens: Ints
    lengths: Ints

    @classmethod
    def pack[Token](cls, sentences: Sequence[Sequence[Token]], token_id: Callable[[Token], int]) -> Self:
        tokens = np.fromiter(map(token_id, chain.from_iterable(sentences)), np.int64)
        return cls(tokens, np.fromiter(map(len, sentences), np.int64))


@dataclass(frozen=True)
class Overlap:
    """For one order: each candidate's distinct n-grams, and the references that have them too."""

    candidate: Ints
    count: Ints
    document_frequency: Ints
    # One element for each reference of the candidate's image that has the n-gram:
    shared: Ints  # index into the three arrays above
    reference: Ints
    reference_count: Ints


@dataclass(frozen=True)
class _Table:
    ngrams: Ints  # sorted (prefix id, last token); the position is the n-gram's id
    document_frequency: NDArray[np.int32]
    entries: Ints  # sorted (n-gram id, reference)
    counts: NDArray[np.int32]


class ReferenceNgrams:
    """The references of a set of images, counted once. Those of one image lie together."""

    def __init__(self, references: Sentences, references_per_image: Sequence[int]) -> None:
        self.lengths = references.lengths
        self.per_image = np.asarray(references_per_image, np.int64)
        self.first = np.cumsum(self.per_image) - self.per_image
        image_of_reference = np.repeat(np.arange(len(self.per_image)), self.per_image)
        self._tables = []
        for ngrams, ngram_ids, reference in _number_ngrams(references):
            entries, counts = np.unique(_join(ngram_ids, reference), return_counts=True)
            ngram_ids, reference = _split(entries)
            new_image = np.diff(_join(ngram_ids, image_of_reference[reference]), prepend=-1) != 0
            frequency = np.bincount(ngram_ids[new_image]).astype(np.int32)
            self._tables.append(_Table(ngrams, frequency, entries, counts.astype(np.int32)))

    def counts(self) -> Iterator[tuple[Ints, NDArray[np.int32], NDArray[np.int32]]]:
        """For each order: the reference, count and document frequency of each reference's n-grams."""
        for table in self._tables:
            ngram_ids, reference = _split(table.entries)
            yield reference, table.counts, table.document_frequency[ngram_ids]

    def overlaps(self, candidates: Sentences, images: Ints) -> list[Overlap]:
        """Compare each candidate with the references of its image, one result for each order."""
        overlaps = []
        known_ids = np.zeros(1, np.int64)
        for table, (ngrams, ngram_ids, candidate) in zip(self._tables, _number_ngrams(candidates), strict=True):
            prefix, last_token = _split(ngrams)
            known_ids = _find(table.ngrams, _join(known_ids[prefix], last_token))
            entries, count = np.unique(_join(ngram_ids, candidate), return_counts=True)
            ngram_ids, candidate = _split(entries)
            known, image = known_ids[ngram_ids], images[candidate]
            lowest = _join(known, self.first[image])
            start = np.searchsorted(table.entries, lowest)
            stop = np.searchsorted(table.entries, lowest + self.per_image[image])
            shared, found = expand_ranges(start, stop - start)
            frequency = np.zeros_like(known)
            frequency[known >= 0] = table.document_frequency[known[known >= 0]]
            reference_count = table.counts[found].astype(np.int64)
            overlaps.append(
                Overlap(candidate, count, frequency, shared, _split(table.entries[found])[1], reference_count)
            )
        return overlaps


def expand_ranges(starts: Ints, lengths: Ints) -> tuple[Ints, Ints]:
    """Every member of every range, as (which range, member)."""
    owner = np.repeat(np.arange(len(starts)), lengths)
    offsets = np.cumsum(lengths) - lengths
    return owner, np.arange(len(owner)) + (starts - offsets)[owner]


def _number_ngrams(sentences: Sentences) -> Iterator[tuple[Ints, Ints, Ints]]:
    """For each order: the distinct n-grams, and each occurrence's n-gram id and sentence."""
    sentence = np.repeat(np.arange(len(sentences.lengths)), sentences.lengths)
    ends = np.cumsum(sentences.lengths)
    last = np.arange(len(sentence))
    ngram_ids = np.zeros_like(last)
    for _ in range(MAX_ORDER):
        ngrams, ngram_ids = np.unique(_join(ngram_ids, sentences.tokens[last]), return_inverse=True)
        yield ngrams, ngram_ids, sentence
        extends = last + 1 < ends[sentence]
        ngram_ids, sentence, last = ngram_ids[extends], sentence[extends], last[extends] + 1


def _find(ordered: Ints, wanted: Ints) -> Ints:
    """The position of each wanted value, or -1."""
    if not len(ordered):
        return np.full_like(wanted, -1)
    position = np.searchsorted(ordered, wanted).clip(max=len(ordered) - 1)
    return np.where(ordered[position] == wanted, position, -1)


def _join(high: Ints, low: Ints) -> Ints:
    return (high << _LOW_BITS) | low


def _split(joined: Ints) -> tuple[Ints, Ints]:
    return joined >> _LOW_BITS, joined & ((1 << _LOW_BITS) - 1)
