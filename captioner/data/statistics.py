"""The figures by which papers describe a caption data set."""

from collections import Counter
from dataclasses import dataclass

from featshard.captioner.data.dataset import Dataset
from featshard.captioner.data.split_labels import SPLITS, Split
from featshard.captioner.data.splits import SplitSource
from featshard.captioner.data.vocabulary import Vocabulary

_TOP_WORDS = 20


@dataclass(frozen=True)
class SplitStatistics:
    images: int
    captions: int
    mean_length: float
    unknown_share: float  # of running words, outside the vocabulary
    lengths: dict[int, int]  # captions by number of words


@dataclass(frozen=True)
class Statistics:
    split_source: SplitSource
    splits: dict[Split, SplitStatistics]
    # These describe the training split.
    distinct_words: int
    min_count: int
    vocabulary: int  # without the special tokens
    top_words: dict[str, int]
    left_out: dict[str, int]


def describe(dataset: Dataset, min_count: int | None = None) -> Statistics:
    min_count = min_count or dataset.min_count()
    counts = {split: dataset.word_counts(split) for split in SPLITS}
    vocabulary = Vocabulary.from_counts(counts["train"], min_count)
    ranked = Vocabulary.from_counts(counts["train"], min_count=1).words
    return Statistics(
        split_source=dataset.split_source,
        splits={split: _describe_split(dataset, split, counts[split], vocabulary) for split in SPLITS},
        distinct_words=len(ranked),
        min_count=min_count,
        vocabulary=len(vocabulary.words),
        top_words={word: counts["train"][word] for word in ranked[:_TOP_WORDS]},
        left_out={
            what: value if isinstance(value, int) else len(value) for what, value in vars(dataset.report).items()
        },
    )


def _describe_split(dataset: Dataset, split: Split, words: Counter[str], vocabulary: Vocabulary) -> SplitStatistics:
    images = dataset.split(split)
    lengths = Counter(len(caption) for image in images for caption in image.captions)
    unknown = sum(count for word, count in words.items() if word not in vocabulary.ids)
    return SplitStatistics(
        images=len(images),
        captions=lengths.total(),
        mean_length=words.total() / max(lengths.total(), 1),
        unknown_share=unknown / max(words.total(), 1),
        lengths=dict(sorted(lengths.items())),
    )
