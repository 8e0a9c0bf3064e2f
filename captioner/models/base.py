"""What training and search need of a model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from featshard.captioner.config import Inputs, ModelConfig
from featshard.captioner.models.arithmetic import Arithmetic
from featshard.captioner.models.rows import Packed, Rows

Tensors = Mapping[str, Tensor]
State = tuple[Tensor, ...]  # of the two LSTMs: hidden, cell, hidden, cell


class Step(NamedTuple):
    hidden: Tensor
    state: State
    attention: dict[str, Tensor]  # weights over "regions", "grid" or "concepts"


class Captioner(nn.Module, ABC):
    """A model's work falls into three parts: once for each image, once for each word, and each step.

    Its features are "regions" (images, n, channels) with "region_mask", "labels" and
    "grid_at_boxes", "grid" (images, cells,
    channels), "global" (images, channels), and "concepts" (images, 5): embedding rows, or -1.
    """

    def __init__(self, config: ModelConfig, inputs: Inputs) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Embedding(max(inputs.tokens - 1, *inputs.concept_rows, 0) + 1, config.embedding)
        self.output = nn.Linear(config.hidden, inputs.tokens)
        nn.init.normal_(self.embedding.weight, std=0.5)

    @abstractmethod
    def encode(self, maths: Arithmetic, features: Tensors) -> Tensors: ...

    @abstractmethod
    def word_terms(self, maths: Arithmetic, tokens: Tensor) -> tuple[Tensor, ...]:
        """Everything that depends on the previous word alone."""

    @abstractmethod
    def step(self, maths: Arithmetic, memory: Tensors, rows: Rows, words: tuple[Tensor, ...], state: State) -> Step: ...

    def initial_state(self, maths: Arithmetic, rows: int) -> State:
        device = self.output.weight.device
        hidden, cell = (
            torch.zeros(rows, self.config.hidden, dtype=each, device=device) for each in (maths.dtype, maths.exact)
        )
        return hidden, cell, hidden, cell

    def logits(self, maths: Arithmetic, hidden: Tensor) -> Tensor:
        return maths.linear(self.output, maths.drop(hidden))

    def forward(self, maths: Arithmetic, features: Tensors, captions: Packed) -> Tensor:
        """The last hidden state at every packed token, given the true words before it."""
        return self.hidden_states(maths, self.encode(maths, features), captions)

    def hidden_states(self, maths: Arithmetic, memory: Tensors, captions: Packed) -> Tensor:
        terms = [term.split(captions.sizes) for term in self.word_terms(maths, captions.inputs)]
        state, hiddens = self.initial_state(maths, captions.sizes[0]), []
        for rows, *words in zip(captions.steps(), *terms, strict=True):
            hidden, state, _ = self.step(maths, memory, rows, tuple(words), first_rows(state, len(rows)))
            hiddens.append(hidden)
        return torch.cat(hiddens)

    def _features(self, maths: Arithmetic, features: Tensor) -> Tensor:
        return maths.normalised(features) if self.config.normalise_features else features.to(maths.dtype)

    def _regions(self, maths: Arithmetic, features: Tensors) -> Tensor:
        regions = self._features(maths, features["regions"])
        if self.config.add_grid:
            return torch.cat([regions, self._features(maths, features["grid_at_boxes"])], dim=2)
        return regions


def region_width(config: ModelConfig, inputs: Inputs) -> int:
    return inputs.channels["regions"] + (inputs.channels["grid"] if config.add_grid else 0)


def first_rows(state: State, count: int) -> State:
    return tuple(each if len(each) == count else each[:count] for each in state)


def masked_mean(rows: Tensor, mask: Tensor) -> Tensor:
    """(images, n, width) to (images, width); zero where there are no rows."""
    shares = mask / mask.sum(dim=1, keepdim=True).clamp(min=1).to(torch.promote_types(rows.dtype, torch.float32))
    return (shares.to(rows.dtype)[:, None] @ rows)[:, 0]


def masked_softmax(scores: Tensor, mask: Tensor) -> Tensor:
    """All zeros where nothing is there to attend to."""
    return scores.masked_fill(~mask, -1e30).softmax(dim=1) * mask
