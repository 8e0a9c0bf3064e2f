"""Which image each running caption belongs to, so that an image's tensors are never copied per caption."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class Rows:
    """Some of the places of an (images, per_image) table: the captions or beams that have not ended."""

    places: Tensor
    image_count: int
    per_image: int

    def __len__(self) -> int:
        return len(self.places)

    @cached_property
    def images(self) -> Tensor:
        return self.places // self.per_image

    def take(self, per_image: Tensor) -> Tensor:
        return per_image.index_select(0, self.images)

    def multiply(self, vectors: Tensor, matrices: Tensor) -> Tensor:
        """Each row's vector times its own image's matrix."""
        table = vectors.new_zeros(self.image_count * self.per_image, vectors.shape[1])
        products = table.index_copy(0, self.places, vectors).view(self.image_count, self.per_image, -1) @ matrices
        return products.flatten(0, 1).index_select(0, self.places)


class Packed(NamedTuple):
    """Captions step by step, longest first, without their padding."""

    inputs: Tensor
    targets: Tensor
    sizes: list[int]  # how many captions are still running at each step
    captions: Rows
    tokens: Rows  # every token as a row of its own

    @classmethod
    def of(cls, targets: Tensor, start: int, pad: int) -> "Packed":
        """From (images, captions, steps)."""
        images, per_image, steps = targets.shape
        targets = targets.flatten(0, 1)
        lengths, order = (targets != pad).sum(dim=1).sort(descending=True, stable=True)
        step, row = torch.nonzero(torch.arange(steps, device=targets.device)[:, None] < lengths).unbind(dim=1)
        places = order[row]
        inputs = targets[places, step - 1].where(step > 0, start)
        sizes = step.bincount().tolist()
        tokens = Rows(places * len(sizes) + step, images, per_image * len(sizes))
        return cls(inputs, targets[places, step], sizes, Rows(order, images, per_image), tokens)

    def steps(self) -> list[Rows]:
        return [replace(self.captions, places=self.captions.places[:size]) for size in self.sizes]
