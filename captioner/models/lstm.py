"""What Up-Down's family and SDA's share."""

from typing import Any

import torch
from torch import Tensor, nn

from featshard.captioner.config import FamilyConfig, Inputs
from featshard.captioner.models.arithmetic import Arithmetic
from featshard.captioner.models.protocol import Captioner, Tensors

State = tuple[Tensor, ...]  # of each LSTM: hidden, cell
SMALL: dict[str, Any] = {"hidden": 512, "attention": 256, "dropout": 0.4, "normalise_features": True}


class LstmConfig(FamilyConfig, frozen=True, kw_only=True):
    embedding: int
    hidden: int
    attention: int
    normalise_features: bool = False
    add_grid: bool = False  # each region also gets the backbone's grid, pooled at its box

    @property
    def region_parts(self) -> tuple[str, ...]:
        return ("regions", "grid_at_boxes") if self.add_grid else ("regions",)

    def region_width(self, inputs: Inputs) -> int:
        return inputs.channels["regions"] + (inputs.channels["grid"] if self.add_grid else 0)


class LstmCaptioner(Captioner):
    def __init__(self, config: LstmConfig, inputs: Inputs) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Embedding(max(inputs.tokens - 1, *inputs.concept_rows, 0) + 1, config.embedding)
        self.output = nn.Linear(config.hidden, inputs.tokens)
        nn.init.normal_(self.embedding.weight, std=0.5)

    def reorder(self, state: State, parents: Tensor) -> State:
        return tuple(each.index_select(0, parents) for each in state)

    def _at_rest(self, maths: Arithmetic, rows: int) -> State:
        zeros = self.output.weight.new_zeros(rows, self.config.hidden)
        return zeros.to(maths.dtype), zeros.to(maths.exact)

    def _features(self, maths: Arithmetic, features: Tensor) -> Tensor:
        return maths.normalised(features) if self.config.normalise_features else features.to(maths.dtype)

    def _regions(self, maths: Arithmetic, features: Tensors) -> Tensor:
        parts = [self._features(maths, features[part]) for part in self.config.region_parts]
        return torch.cat(parts, dim=2) if len(parts) > 1 else parts[0]


def first_rows(state: State, count: int) -> State:
    return tuple(each if len(each) == count else each[:count] for each in state)


def masked_softmax(scores: Tensor, mask: Tensor) -> Tensor:
    """All zeros where nothing is there to attend to."""
    return scores.masked_fill(~mask, -1e30).softmax(dim=1) * mask
