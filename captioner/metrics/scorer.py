"""Runs the chosen metrics against references that are tokenized and counted once."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from functools import cached_property
from itertools import count, islice

import numpy as np

from featshard.captioner.metrics.bleu import bleu_tally
from featshard.captioner.metrics.cider import CiderD
from featshard.captioner.metrics.meteor import Meteor, running_meteor
from featshard.captioner.metrics.ngrams import ReferenceNgrams, Sentences
from featshard.captioner.metrics.ptb import ptb_tokenize
from featshard.captioner.metrics.rouge import rouge_l
from featshard.captioner.metrics.spice import Spice
from featshard.captioner.metrics.tally import Tally


class Scorer:
    """Scores the first `scored` images; any others only add to CIDEr's document frequencies.

    Java programs run until `cleanup` closes.
    """

    def __init__(
        self, references: Sequence[Sequence[str]], scored: int, metrics: Collection[str], cleanup: ExitStack
    ) -> None:
        self._metrics = metrics
        self._java_metrics: list[Meteor | Spice] = [Spice()] if "spice" in metrics else []
        if "meteor" in metrics:
            self._java_metrics.insert(0, cleanup.enter_context(running_meteor()))
        self._references_per_image = [len(image) for image in references]
        self._tokenized = ptb_tokenize(caption for image in references for caption in image)
        remaining = iter(self._tokenized)
        self._references = [list(islice(remaining, size)) for size in self._references_per_image[:scored]]
        self._token_ids: defaultdict[str, int] = defaultdict(count().__next__)

    def tallies(self, candidates: Sequence[Sequence[str]]) -> list[Tally]:
        tallies = []
        if "bleu" in self._metrics or "cider" in self._metrics:
            packed = Sentences.pack(candidates, self._token_ids.__getitem__)
            images = np.arange(len(candidates))
            overlaps = self._ngrams.overlaps(packed, images)
        if "bleu" in self._metrics:
            tallies.append(bleu_tally(self._ngrams, overlaps, packed.lengths, images))
        if "rouge" in self._metrics:
            rouge = np.fromiter(map(rouge_l, candidates, self._references), np.float64)
            tallies.append(Tally.of_mean("ROUGE-L", rouge))
        if "cider" in self._metrics:
            cider = CiderD(self._ngrams).scores(overlaps, packed.lengths, images)
            tallies.append(Tally.of_mean("CIDEr", cider))
        return tallies + [metric.tally(candidates, self._references) for metric in self._java_metrics]

    @cached_property
    def _ngrams(self) -> ReferenceNgrams:
        packed = Sentences.pack(self._tokenized, self._token_ids.__getitem__)
        return ReferenceNgrams(packed, self._references_per_image)
