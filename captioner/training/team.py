"""The processes that train one model together. Each takes a share of every batch."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import distributed, nn


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    @property
    def share(self) -> slice:
        return slice(self.rank, None, self.size)

    def add_up(self, model: nn.Module, figures: list[float]) -> list[float]:
        """Sum the gradients, in place, and the figures, in one exchange."""
        if self.size == 1:
            return figures
        parameters = list(model.parameters())
        gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in parameters]
        flat = torch.cat([*(each.flatten() for each in gradients), gradients[0].new_tensor(figures)])
        distributed.all_reduce(flat)
        *sums, totals = flat.split([*(each.numel() for each in parameters), len(figures)])
        for parameter, total in zip(parameters, sums, strict=True):
            parameter.grad = total.view_as(parameter)
        return [float(total) for total in totals]

    def gather[T](self, value: T) -> list[T]:
        """Everyone's value. No one goes on until all have arrived."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        distributed.all_gather_object(values, value)
        return values
