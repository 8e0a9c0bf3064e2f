"""The checkpoint's tensors, and fused layers made from them."""

from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import NamedTuple

from torch import Tensor

from featshard.compute.runtime import Runtime
from featshard.extract.detectors.frcnn.spec import ATTRIBUTES, CHANNELS, OBJECTS
from featshard.extract.kernels.fused import FusedConv, ResidualBlock, fold_norm

Tensors = Mapping[str, Tensor]
NORM_FIELDS = ("weight", "bias", "running_mean", "running_var")
ANCHORS_PER_CELL = 12
STEM = "backbone.stem.conv1"
ANCHORS = "proposal_generator.anchor_generator.cell_anchors.0"
PROPOSER = "proposal_generator.rpn_head"
PREDICTOR = "roi_heads.box_predictor"


class Stage(NamedTuple):
    name: str
    blocks: int
    inputs: int
    inner: int
    stride: int


TRUNK = (
    Stage("backbone.res2", 3, 64, 64, 1),
    Stage("backbone.res3", 4, 256, 128, 2),
    Stage("backbone.res4", 23, 512, 256, 2),
)
BOX_STAGE = Stage("roi_heads.res5", 3, 1024, 512, 1)


def expected_shapes() -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {ANCHORS: (ANCHORS_PER_CELL, 4)}
    for name, shape in _normed_convolutions():
        shapes[f"{name}.weight"] = shape
        shapes |= {f"{name}.norm.{field}": shape[:1] for field in NORM_FIELDS}
    with_bias = {
        f"{PROPOSER}.conv": (512, 1024, 3, 3),
        f"{PROPOSER}.objectness_logits": (ANCHORS_PER_CELL, 512, 1, 1),
        f"{PROPOSER}.anchor_deltas": (4 * ANCHORS_PER_CELL, 512, 1, 1),
        f"{PREDICTOR}.cls_score": (OBJECTS + 1, CHANNELS),
        f"{PREDICTOR}.bbox_pred": (4 * OBJECTS, CHANNELS),
        f"{PREDICTOR}.fc_attr": (512, CHANNELS + 256),
        f"{PREDICTOR}.attr_score": (ATTRIBUTES + 1, 512),
    }
    for name, shape in with_bias.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes | {f"{PREDICTOR}.cls_embedding.weight": (OBJECTS + 1, 256)}


def weight_and_bias(tensors: Tensors, name: str) -> tuple[Tensor, Tensor]:
    """Of a layer, with its batch norm folded in if it has one."""
    if f"{name}.bias" in tensors:
        return tensors[f"{name}.weight"].float(), tensors[f"{name}.bias"].float()
    norm = SimpleNamespace(**{field: tensors[f"{name}.norm.{field}"] for field in NORM_FIELDS})
    return fold_norm(tensors[f"{name}.weight"], norm)


def convolution(tensors: Tensors, name: str, runtime: Runtime, *, stride: int = 1, relu: bool = True) -> FusedConv:
    weight, bias = weight_and_bias(tensors, name)
    padding = weight.shape[-1] // 2
    return FusedConv(weight, bias, runtime, stride=(stride, stride), padding=(padding, padding), relu=relu)


def block(tensors: Tensors, stage: Stage, index: int, runtime: Runtime) -> ResidualBlock:
    """As in Caffe, a stage's stride is on its first 1×1 convolution, not on the 3×3."""
    name, stride = f"{stage.name}.{index}", 1 if index else stage.stride
    return ResidualBlock(
        [convolution(tensors, f"{name}.conv{n}", runtime, stride=stride if n == 1 else 1) for n in (1, 2, 3)],
        None if index else convolution(tensors, f"{name}.shortcut", runtime, stride=stride, relu=False),
    )


def _normed_convolutions() -> Iterator[tuple[str, tuple[int, ...]]]:
    yield STEM, (64, 3, 7, 7)
    for name, blocks, inputs, inner, _ in (*TRUNK, BOX_STAGE):
        yield f"{name}.0.shortcut", (4 * inner, inputs, 1, 1)
        for index in range(blocks):
            yield f"{name}.{index}.conv1", (inner, 4 * inner if index else inputs, 1, 1)
            yield f"{name}.{index}.conv2", (inner, inner, 3, 3)
            yield f"{name}.{index}.conv3", (4 * inner, inner, 1, 1)
