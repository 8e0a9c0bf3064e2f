"""What a model did for each word of a caption."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from featshard.captioner.caption_files import Caption


class WordView(NamedTuple):
    word: str
    probability: float
    heat: NDArray[np.float32] | None  # attention over the picture, at any resolution
    concept_weights: list[float]


class Explanation(NamedTuple):
    caption: Caption
    words: list[WordView]
    concepts: dict[str, float]  # those that the model was shown, with their scores
