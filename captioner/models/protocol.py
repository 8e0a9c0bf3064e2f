"""What training and search need of a model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from featshard.captioner.models.arithmetic import Arithmetic
from featshard.captioner.models.rows import Packed, Rows

Tensors = Mapping[str, Tensor]
Words = tuple[Tensor, ...]


class Step(NamedTuple):
    hidden: Tensor
    state: Any  # only the family looks inside
    attention: dict[str, Tensor]  # for the pictures: weights over "regions", "concepts", or "grid" (flat, or coarser)


class Captioner(nn.Module, ABC):
    output: nn.Linear  # from a hidden state to the vocabulary, with a bias
    is_recurrent = True  # if not, `forward` is much faster than its steps, and `step` need not give gradients

    @abstractmethod
    def encode(self, maths: Arithmetic, features: Tensors) -> Tensors:
        """The memory: all that depends on the images alone. `model_features` describes the features."""

    @abstractmethod
    def forward(self, maths: Arithmetic, memory: Tensors, captions: Packed) -> Tensor:
        """The hidden state at every packed token, given the true words before it."""

    @abstractmethod
    def step(self, maths: Arithmetic, memory: Tensors, rows: Rows, words: Words, state: Any) -> Step:
        """One more word of each row. `words` are the previous word's terms, and `state` is at first None."""

    @abstractmethod
    def reorder(self, state: Any, parents: Tensor) -> Any:
        """The state's rows at `parents`, which may repeat some and leave out others."""

    def adapt_to(self, features: Tensors) -> None:
        """Sees some of the training images before the first step of a new run."""

    def word_terms(self, maths: Arithmetic, tokens: Tensor) -> Words:
        """All that depends on the previous word alone, which a large job computes once for the vocabulary."""
        return (tokens,)

    def logits(self, maths: Arithmetic, hidden: Tensor) -> Tensor:
        return maths.linear(self.output, maths.drop(hidden))
