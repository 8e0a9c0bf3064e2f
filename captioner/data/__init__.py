"""Caption files, their splits and images, and the vocabulary."""

from featshard.captioner.data.caption_file import CaptionFile, read_caption_file
from featshard.captioner.data.dataset import CaptionedImage, Dataset, MatchReport, load_dataset
from featshard.captioner.data.split_labels import SPLITS, Split
from featshard.captioner.data.splits import SplitSource
from featshard.captioner.data.vocabulary import Vocabulary
from featshard.captioner.data.words import split_words

__all__ = [
    "SPLITS",
    "CaptionFile",
    "CaptionedImage",
    "Dataset",
    "MatchReport",
    "Split",
    "SplitSource",
    "Vocabulary",
    "load_dataset",
    "read_caption_file",
    "split_words",
]
