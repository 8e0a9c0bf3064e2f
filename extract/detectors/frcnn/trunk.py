"""The whole-image part of the network: ResNet-101 up to its fourth stage, and the region proposals."""

import math

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import clip_boxes_to_image, nms

from featshard.compute.runtime import Runtime
from featshard.extract.detectors.frcnn import layout
from featshard.extract.kernels.fused import FusedConv

STRIDE = 16
BEFORE_NMS = 6000
PROPOSALS = 300
PROPOSAL_IOU = 0.7
LARGEST_LOG_SCALE = math.log(1000 / 16)
SMALLEST_SIDE = 3  # of the pooling's input; only a sliver of an image is narrower


class Trunk:
    def __init__(self, tensors: layout.Tensors, runtime: Runtime) -> None:
        self._stem = layout.convolution(tensors, layout.STEM, runtime, stride=2)
        self.stages = [
            [layout.block(tensors, stage, n, runtime) for n in range(stage.blocks)] for stage in layout.TRUNK
        ]

    def stem(self, pixels: Tensor) -> Tensor:
        x = self._stem(pixels)
        if min(x.shape[2:]) < SMALLEST_SIDE:  # zeros cannot change a maximum of ReLU outputs
            x = functional.pad(x, (0, max(0, SMALLEST_SIDE - x.shape[3]), 0, max(0, SMALLEST_SIDE - x.shape[2])))
        return functional.max_pool2d(x, kernel_size=3, stride=2, ceil_mode=True)

    def __call__(self, pixels: Tensor) -> Tensor:
        x = self.stem(pixels)
        for stage in self.stages:
            for block in stage:
                x = block(x)
        return x


class Proposer:
    def __init__(self, tensors: layout.Tensors, runtime: Runtime) -> None:
        self._hidden = layout.convolution(tensors, f"{layout.PROPOSER}.conv", runtime)
        outputs = [
            layout.weight_and_bias(tensors, f"{layout.PROPOSER}.{name}")
            for name in ("objectness_logits", "anchor_deltas")
        ]
        weights, biases = zip(*outputs, strict=True)
        self._outputs = FusedConv(torch.cat(weights), torch.cat(biases), runtime.in_float32(), relu=False)
        self._anchors = tensors[layout.ANCHORS].float().to(runtime.device)

    def maps(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Objectness (rows, columns, anchors) and deltas (rows, columns, 4 × anchors)."""
        outputs = self._outputs(self._hidden(features))[0].permute(1, 2, 0)
        return outputs[..., : layout.ANCHORS_PER_CELL], outputs[..., layout.ANCHORS_PER_CELL :]

    def __call__(self, features: Tensor, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
        """Up to 300 boxes inside an input of this (height, width), and their logits, best first."""
        logit_map, delta_map = self.maps(features)
        logits, best = (each[:BEFORE_NMS] for each in logit_map.flatten().sort(descending=True, stable=True))
        row, column, anchor = torch.unravel_index(best, logit_map.shape)
        anchors = self._anchors[anchor] + STRIDE * torch.stack([column, row, column, row], dim=1)
        boxes = clip_boxes_to_image(apply_deltas(anchors, delta_map.reshape(-1, 4)[best]), size)
        has_area = (boxes[:, 2:] > boxes[:, :2]).all(dim=1)
        boxes, logits = boxes[has_area], logits[has_area]
        kept = nms(boxes, logits, PROPOSAL_IOU)[:PROPOSALS]
        return boxes[kept], logits[kept]


def apply_deltas(boxes: Tensor, deltas: Tensor) -> Tensor:
    sides = boxes[:, 2:] - boxes[:, :2]
    centres = boxes[:, :2] + 0.5 * sides + deltas[:, :2] * sides
    halves = 0.5 * sides * deltas[:, 2:].clamp(max=LARGEST_LOG_SCALE).exp()
    return torch.cat([centres - halves, centres + halves], dim=1)
