"""An image's global vector, grid and regions as one sequence of tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from featshard.captioner.config import Inputs
from featshard.captioner.models.arithmetic import Arithmetic
from featshard.captioner.models.protocol import Tensors

LEAST_SPREAD = 0.1  # of the mean over the channels, so that one which is nearly always zero is not blown up


class Projection(nn.Module):
    """Standardises each channel first. Encoders have a few huge channels, which would drown the others."""

    mean: Tensor
    spread: Tensor

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(channels, width)
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("spread", torch.ones(channels))

    def adapt_to(self, vectors: Tensor) -> None:
        if len(vectors) > 1:
            spread, mean = torch.std_mean(vectors.to(self.mean.dtype), dim=0)
            spread = spread.maximum(LEAST_SPREAD * spread.mean())
            self.mean.copy_(mean)
            self.spread.copy_(spread.where(spread > 0, 1))

    def forward(self, maths: Arithmetic, vectors: Tensor) -> Tensor:
        standard = (vectors.to(maths.exact) - self.mean).div_(self.spread).to(maths.dtype)
        return maths.linear(self.linear, maths.drop(standard))


class ImageTokens(nn.Module):
    """The first token stands for the whole image: the global vector, or else the mean of the others."""

    def __init__(self, sources: Sequence[str], inputs: Inputs, width: int, grid_side: int) -> None:
        super().__init__()
        self._grid_shape = rows, columns = inputs.grid_shape
        self._coarse_shape = min(rows, grid_side), min(columns, grid_side)
        kinds = (kind for kind in ("global", "grid", "regions") if kind in sources)
        self._projections = {kind: Projection(inputs.channels[kind], width) for kind in kinds}
        self.projections = nn.ModuleDict(self._projections)

    def adapt_to(self, features: Tensors) -> None:
        for kind, projection in self._projections.items():
            vectors = self._vectors(features, kind)
            projection.adapt_to(vectors[features["region_mask"]] if kind == "regions" else vectors.flatten(0, 1))

    def forward(self, maths: Arithmetic, features: Tensors) -> tuple[Tensor, Tensor | None, Tensor]:
        """The tokens, (images, n, width); which of them are there, unless all are; and the first."""
        parts = [projection(maths, self._vectors(features, kind)) for kind, projection in self._projections.items()]
        tokens, present = torch.cat(parts, dim=1), None
        if "regions" in self._projections:  # which come last
            mask = features["region_mask"]
            present = functional.pad(mask, (tokens.shape[1] - mask.shape[1], 0), value=True)
        if "global" not in self._projections:
            shares = tokens.new_ones(tokens.shape[:2]) if present is None else present.to(tokens.dtype)
            shares = shares / shares.sum(dim=1, keepdim=True).clamp(min=1)
            tokens = torch.cat([shares[:, None] @ tokens, tokens], dim=1)
            present = None if present is None else functional.pad(present, (1, 0), value=True)
        return tokens, present, tokens[:, 0]

    def by_source(self, weights: Tensor) -> dict[str, Tensor]:
        """From (rows, tokens) to weights over the coarse grid, or over the regions if there is no grid."""
        if "grid" in self._projections:
            rows, columns = self._coarse_shape
            return {"grid": weights[:, 1 : 1 + rows * columns].unflatten(1, self._coarse_shape)}
        return {"regions": weights[:, 1:]} if "regions" in self._projections else {}

    def _vectors(self, features: Tensors, kind: str) -> Tensor:
        vectors = features[kind]
        if kind == "grid" and self._coarse_shape != self._grid_shape:
            cells = vectors.unflatten(1, self._grid_shape).permute(0, 3, 1, 2)
            return functional.adaptive_avg_pool2d(cells, self._coarse_shape).flatten(2).mT
        return vectors[:, None] if kind == "global" else vectors
