"""CIDEr-D on token ids: the reward of self-critical training."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count

import numpy as np
from numpy.typing import ArrayLike

from featshard.captioner.data.vocabulary import Vocabulary
from featshard.captioner.metrics.cider import CiderD
from featshard.captioner.metrics.ngrams import Floats, ReferenceNgrams, Sentences
from featshard.store.errors import FeatshardError


class CiderReward:
    """Scores sampled captions against `references`: the tokenized captions of each training image.

    The end token counts in samples, references and document frequencies; without it a model learns
    to stop on "with a". Reference words outside the vocabulary keep ids of their own, so that
    sampling the unknown token earns nothing.
    """

    def __init__(self, references: Sequence[Sequence[Sequence[str]]], vocabulary: Vocabulary) -> None:
        if len(references) < 2 or not all(references):
            raise FeatshardError("The CIDEr reward needs at least two training images, each with a caption.")
        token_ids = defaultdict(count(len(vocabulary)).__next__, vocabulary.ids)
        words = Sentences.pack([caption for image in references for caption in image], token_ids.__getitem__)
        ended = Sentences(np.insert(words.tokens, words.lengths.cumsum(), Vocabulary.END), words.lengths + 1)
        self._references = ReferenceNgrams(ended, [len(image) for image in references])
        self._cider = CiderD(self._references)

    def __call__(self, samples: ArrayLike, images: ArrayLike) -> Floats:
        """One reward for each row of `samples`, (n, steps); `images`, (n,), indexes the references.

        A row has no start token. It runs up to and including its first end token, or up to padding.
        """
        tokens, image_indices = np.asarray(samples, np.int64), np.asarray(images, np.int64)
        if tokens.ndim != 2 or image_indices.shape != tokens.shape[:1]:
            raise ValueError(f"expected (n, steps) and (n,), not {tokens.shape} and {image_indices.shape}")
        over = tokens == Vocabulary.PAD
        over[:, 1:] |= tokens[:, :-1] == Vocabulary.END
        counted = ~np.logical_or.accumulate(over, axis=1)
        candidates = Sentences(tokens[counted], counted.sum(axis=1))
        overlaps = self._references.overlaps(candidates, image_indices)
        return self._cider.scores(overlaps, candidates.lengths, image_indices)
