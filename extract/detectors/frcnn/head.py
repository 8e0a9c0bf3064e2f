"""The per-box part of the network, which is nine tenths of its arithmetic."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from featshard.compute.runtime import Runtime
from featshard.extract.detectors.frcnn import layout
from featshard.extract.detectors.frcnn.pooling import SIDE, pool_distinct_bins
from featshard.extract.detectors.frcnn.spec import CHANNELS, OBJECTS
from featshard.extract.detectors.frcnn.trunk import apply_deltas
from featshard.extract.kernels.fused import FastLinear, ResidualBlock

DELTA_WEIGHTS = (10.0, 10.0, 5.0, 5.0)
QUARTERS = 4
QUARTER_SIDE = SIDE // 2
CPU_CHUNK = 32  # quarters at a time, so that their activations stay in the cache
GPU_CHUNK = 2048


class PooledBoxes(NamedTuple):
    """The first block's two 1×1 convolutions of every distinct bin, and the bins of each box's quarters."""

    reduced: Tensor
    shortcut: Tensor
    bins: Tensor  # (boxes, 4, 49)


class BoxHead:
    """Every 3×3 convolution here has dilation 2, so a box's 14×14 positions are four interleaved 7×7
    quarters that never meet. Each runs through plain convolutions; the feature is their mean."""

    def __init__(self, tensors: layout.Tensors, runtime: Runtime) -> None:
        self._runtime = runtime
        stage, first = layout.BOX_STAGE, f"{layout.BOX_STAGE.name}.0"
        self._reduce = layout.convolution(tensors, f"{first}.conv1", runtime)
        self._shortcut = layout.convolution(tensors, f"{first}.shortcut", runtime, relu=False)
        self._rest_of_first = [layout.convolution(tensors, f"{first}.conv{n}", runtime) for n in (2, 3)]
        self._blocks: list[ResidualBlock] = [layout.block(tensors, stage, n, runtime) for n in range(1, stage.blocks)]

    def pool(self, maps: Sequence[Tensor], boxes: Sequence[Tensor]) -> PooledBoxes:
        """The boxes of several images, one after another. No image is padded."""
        tables, indexes, offset = [], [], 0
        for features, of_image in zip(maps, boxes, strict=True):
            if not len(of_image):
                continue
            # Rounding first changes no maximum that rounding afterwards would not.
            table, index = pool_distinct_bins(features.to(self._runtime.dtype), of_image)
            tables.append(table)
            indexes.append(index + offset)
            offset += len(table)
        bins = _as_map((torch.cat(tables) if len(tables) > 1 else tables[0])[None, :, None])
        index = torch.cat(indexes).view(-1, QUARTER_SIDE, 2, QUARTER_SIDE, 2).permute(0, 2, 4, 1, 3)
        reduced, shortcut = (layer(bins)[0, :, :, 0].T for layer in (self._reduce, self._shortcut))
        return PooledBoxes(reduced, shortcut, index.reshape(-1, QUARTERS, QUARTER_SIDE**2))

    def quarter_features(self, pooled: PooledBoxes, index: Tensor) -> Tensor:
        """(n, 2048) float32 for the quarters whose bins are `index`, (n, 49)."""
        means = torch.empty(len(index), CHANNELS, device=index.device)
        size = GPU_CHUNK if self._runtime.on_gpu else CPU_CHUNK
        for start in range(0, len(index), size):
            bins = index[start : start + size].flatten()
            reduced, skip = (
                _as_map(table.index_select(0, bins).view(-1, QUARTER_SIDE, QUARTER_SIDE, table.shape[1]))
                for table in (pooled.reduced, pooled.shortcut)
            )
            spatial, expand = self._rest_of_first
            x = expand(spatial(reduced), skip)
            for block in self._blocks:
                x = block(x)
            means[start : start + size] = x.permute(0, 2, 3, 1).flatten(1, 2).mean(dim=1, dtype=torch.float32)
        return means

    def __call__(self, maps: Sequence[Tensor], boxes: Sequence[Tensor]) -> list[Tensor]:
        """Each image's (boxes, 2048) features."""
        counts = [len(each) for each in boxes]
        everything = torch.arange(sum(counts), device=self._runtime.device)
        return list(Quarters(self, maps, boxes).mean(everything, range(QUARTERS)).split(counts))


class Quarters:
    """The boxes' quarters, each computed when it is first asked for. Equal ones are computed once, so
    boxes that round to the same cells tie exactly."""

    def __init__(self, head: BoxHead, maps: Sequence[Tensor], boxes: Sequence[Tensor]) -> None:
        self._head = head
        self._count = sum(map(len, boxes))
        if self._count:
            self._pooled = head.pool(maps, boxes)
            self._bins, places = self._pooled.bins.flatten(0, 1).unique(dim=0, return_inverse=True)
            self._places = places.view(-1, QUARTERS)
            self._features = torch.empty(len(self._bins), CHANNELS, device=places.device)
            self._is_known = torch.zeros(len(self._bins), dtype=torch.bool, device=places.device)

    def __len__(self) -> int:
        return self._count

    def mean(self, boxes: Tensor, quarters: Sequence[int]) -> Tensor:
        if not len(boxes):
            return torch.empty(0, CHANNELS, device=boxes.device)
        return self.of(boxes, quarters).mean(dim=1)

    def of(self, boxes: Tensor, quarters: Sequence[int]) -> Tensor:
        places: Tensor = self._places[boxes][:, list(quarters)]
        new = places[~self._is_known[places]].unique()
        self._features[new] = self._head.quarter_features(self._pooled, self._bins[new])
        self._is_known[new] = True
        return self._features[places]

    def replace(self, boxes: Tensor, other: "Quarters") -> None:
        """Takes these boxes' quarters from `other`, which has just them."""
        places = self._places[boxes]
        self._features[places] = other.of(torch.arange(len(boxes)), range(QUARTERS))
        self._is_known[places] = True


class Predictor:
    """Objects, refined boxes and attributes from box features, all in float32."""

    def __init__(self, tensors: layout.Tensors, runtime: Runtime) -> None:
        def linear(name: str) -> FastLinear:
            return FastLinear(*layout.weight_and_bias(tensors, f"{layout.PREDICTOR}.{name}"), runtime.in_float32())

        self._logits, self._attribute_hidden, self._attribute_logits = map(
            linear, ("cls_score", "fc_attr", "attr_score")
        )
        weight, bias = layout.weight_and_bias(tensors, f"{layout.PREDICTOR}.bbox_pred")
        self._delta_weight = weight.view(OBJECTS, 4, CHANNELS).to(runtime.device)
        self._delta_bias = bias.view(OBJECTS, 4).to(runtime.device)
        self._embedding = tensors[f"{layout.PREDICTOR}.cls_embedding.weight"].float().to(runtime.device)

    def probabilities(self, features: Tensor) -> Tensor:
        """Of the objects and, last, the background."""
        return functional.softmax(self._logits(features), dim=1)

    def refine(self, features: Tensor, proposals: Tensor, labels: Tensor) -> Tensor:
        """Only each box's own class: four rows of the 6,400."""
        deltas = (self._delta_weight[labels] * features[:, None]).sum(dim=2) + self._delta_bias[labels]
        return apply_deltas(proposals, deltas / deltas.new_tensor(DELTA_WEIGHTS))

    def attributes(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Scores and ids. The class that conditions them may be the background."""
        joined = torch.cat([features, self._embedding[self.probabilities(features).argmax(dim=1)]], dim=1)
        logits = self._attribute_logits(functional.relu(self._attribute_hidden(joined)))
        scores, ids = logits[:, :-1].softmax(dim=1).max(dim=1)
        return scores, ids


def _as_map(channels_last: Tensor) -> Tensor:
    return channels_last.permute(0, 3, 1, 2)
