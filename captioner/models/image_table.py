"""Attention over a table with a line for each image, so that an image's keys serve all its captions and beams."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from featshard.captioner.models.arithmetic import round_rows
from featshard.captioner.models.rows import Rows


class ImageTable:
    """Moves vectors between a list of tokens, (length, heads × n), and a table, (images, heads, places, n).

    The list is padded to a round length. Its padding and the table's empty places hold copies of other vectors.
    """

    def __init__(self, rows: Rows, heads: int, length: int, empty_place: int = 0) -> None:
        device, images, per_image = rows.places.device, rows.image_count, rows.per_image
        self.length, self._heads, self._shape = length, heads, (images, heads, per_image, -1)
        tokens = torch.full((images * per_image,), length - 1, device=device)
        self.tokens = tokens.index_copy_(0, rows.places, torch.arange(len(rows), device=device)).view(images, -1)
        head = torch.arange(heads, device=device)
        places = functional.pad(rows.places, (0, length - len(rows)), value=empty_place)[:, None]
        self._to_table = (self.tokens[:, None] * heads + head[:, None]).flatten()
        self._to_list = ((places // per_image * heads + head) * per_image + places % per_image).flatten()

    @classmethod
    def of_step(cls, rows: Rows, heads: int) -> "ImageTable":
        """A place for each beam. It gives no gradients."""
        return cls(rows, heads, round_rows(len(rows)))

    @classmethod
    def of_captions(cls, tokens: Rows, heads: int) -> "ImageTable":
        """An image's captions lie end to end. A spare token and a spare place carry the padding's zero gradient."""
        taken = torch.zeros(tokens.image_count * tokens.per_image, dtype=torch.long, device=tokens.places.device)
        counts = taken.index_fill_(0, tokens.places, 1).view(tokens.image_count, -1).cumsum(dim=1)
        per_image = round_rows(int(counts.max()) + 1)
        places = tokens.images * per_image + counts.flatten()[tokens.places] - 1
        rows = Rows(places, tokens.image_count, per_image)
        return cls(rows, heads, round_rows(len(tokens) + 1), empty_place=per_image - 1)

    def padded(self, of_tokens: Tensor) -> Tensor:
        return functional.pad(of_tokens, (0, 0) * (of_tokens.dim() - 1) + (0, self.length - len(of_tokens)))

    def table(self, listed: Tensor) -> Tensor:
        vectors = listed.view(self.length * self._heads, -1)
        return _Rearranged.apply(vectors, self._to_table, self._to_list).view(self._shape)

    def listed(self, table: Tensor) -> Tensor:
        vectors = table.flatten(0, 2)
        return _Rearranged.apply(vectors, self._to_list, self._to_table).view(self.length, -1)


def attention_weights(queries: Tensor, keys: Tensor, bias: Tensor | None) -> Tensor:
    """Plain products: on a CPU, the backward pass of torch's fused attention takes four times as long."""
    scores: Tensor = (queries * queries.shape[-1] ** -0.5) @ keys.mT
    return (scores if bias is None else scores.add_(bias)).softmax(dim=-1)


def bias_of(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """From (images, queries, keys), for every head."""
    return torch.where(visible, 0, -1e30).to(dtype)[:, None]


class _Rearranged(torch.autograd.Function):
    """Gathers in both directions, which is faster than scattering and adds nothing up in a varying order."""

    @staticmethod
    def forward(ctx: Any, vectors: Tensor, there: Tensor, back: Tensor) -> Tensor:
        ctx.back = back
        return vectors.index_select(0, there)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(0, ctx.back), None, None
