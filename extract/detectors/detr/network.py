"""DETR from transformers, with its backbone and matrix products on the fast path."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torchvision.ops import box_convert
from transformers import DetrForObjectDetection

from featshard.compute.runtime import Runtime
from featshard.extract.backbones.network import normalised
from featshard.extract.backbones.resnet_network import FastResNet, has_resnet_layout
from featshard.extract.checkpoints import load_pretrained
from featshard.extract.detectors.detr.selection import covering_tiles, distinct_detections
from featshard.extract.detectors.detr.spec import DetrDetector
from featshard.extract.detectors.regions import Regions
from featshard.extract.grid_pooling import pool_boxes
from featshard.extract.kernels.fused import FastLinear
from featshard.extract.producer import Photo
from featshard.extract.weights import WeightsError


class DetrInput(NamedTuple):
    pixels: NDArray[np.uint8]
    size: tuple[int, int]


class Detr:
    def __init__(self, recipe: DetrDetector, runtime: Runtime) -> None:
        self._recipe, self._runtime = recipe, runtime
        self._model = _load(recipe)
        self._is_class = torch.tensor([name != "N/A" for name in recipe.labels[:-1]])  # COCO's ids have gaps
        core = self._model.model
        self._backbone = FastResNet(core.backbone.model, runtime)
        self._project = FastLinear(core.input_projection.weight.flatten(1), core.input_projection.bias, runtime)
        del core.backbone, core.input_projection
        # The two heads stay in float32: rounding there moves boxes and scores directly.
        for name, layer in list(core.named_modules()):
            if isinstance(layer, nn.Linear):
                core.set_submodule(name, FastLinear(layer.weight, layer.bias, runtime))
        self._model.to(runtime.device)

    def prepare(self, photo: Photo) -> DetrInput:
        return DetrInput(self._recipe.preprocessing(photo), photo.image.size)

    def __call__(self, inputs: Sequence[DetrInput]) -> list[Regions]:
        pixels = self._runtime.upload([each.pixels for each in inputs])
        grids = self._backbone(normalised(pixels, self._recipe.preprocessing))
        probabilities, boxes = self.guess(grids)
        # Selection is many tiny steps, which a GPU is slow at.
        per_image = zip(inputs, grids, probabilities.cpu(), boxes.cpu(), strict=True)
        return [self._regions(each.size, *outputs) for each, *outputs in per_image]

    def guess(self, grids: Tensor) -> tuple[Tensor, Tensor]:
        """Every query's class probabilities, and its box in the unit square."""
        core = self._model.model
        count, rows, columns, channels = grids.shape
        shape = torch.Size([1, channels, rows, columns])
        positions = core.position_embedding(shape=shape, device=grids.device, dtype=torch.float32)
        positions = positions.flatten(2).transpose(1, 2)
        cells = self._project(grids.flatten(1, 2))
        memory = core.encoder(inputs_embeds=cells, spatial_position_embeddings=positions)
        queries = core.query_position_embeddings.weight.expand(count, -1, -1)
        states = core.decoder(
            inputs_embeds=torch.zeros_like(queries),
            encoder_hidden_states=memory.last_hidden_state,
            spatial_position_embeddings=positions,
            object_queries_position_embeddings=queries,
        ).last_hidden_state
        boxes = box_convert(self._model.bbox_predictor(states).sigmoid(), "cxcywh", "xyxy")
        return self._model.class_labels_classifier(states).softmax(dim=-1)[..., :-1], boxes.clamp(0, 1)

    def _regions(self, size: tuple[int, int], grid: Tensor, probabilities: Tensor, boxes: Tensor) -> Regions:
        probabilities = probabilities * self._is_class
        scores, labels = probabilities.max(dim=1)
        kept = distinct_detections(boxes, scores, labels, self._recipe.selection)
        tiles = covering_tiles(boxes[kept], self._recipe.selection)
        boxes = torch.cat([boxes[kept], tiles])
        unlabelled = len(self._recipe.labels) - 1
        return Regions(
            features=pool_boxes(grid.float(), boxes.to(grid.device)),
            boxes=boxes * torch.tensor([*size, *size]),
            labels=torch.cat([labels[kept], torch.full((len(tiles),), unlabelled)]),
            label_scores=torch.cat([scores[kept], torch.zeros(len(tiles))]),
            class_scores=probabilities[kept],
        )


def _load(recipe: DetrDetector) -> Any:
    recipe.config.here()
    model, _ = load_pretrained(DetrForObjectDetection, recipe.weights.here().parent)
    encoder = model.model.backbone
    if not has_resnet_layout(encoder.model) or encoder.intermediate_channel_sizes[-1] != recipe.channels:
        raise WeightsError(f"{recipe.origin}: only a DETR on a timm ResNet-50, -101 or -152 can be used.")
    return model
