"""Our Faster R-CNN with few blocks, few proposals and random weights, which takes a moment to run."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

from featshard.extract.detectors.frcnn import layout, trunk
from featshard.extract.detectors.frcnn import network as detector
from featshard.extract.detectors.frcnn.spec import FrcnnDetector


@contextmanager
def shallow_frcnn():
    """Gives a function that loads it."""

    def load(runtime, selection="nms", takes_boxes=False):
        weights = SimpleNamespace(here=lambda: None)
        recipe = FrcnnDetector.__new__(FrcnnDetector)
        vars(recipe).update(weights=weights, size=(48, 80), selection=selection, takes_boxes=takes_boxes)
        with mock.patch.object(detector, "read_tensors", return_value=tensors):
            return detector.FasterRcnn(recipe, runtime)

    stages = [stage._replace(blocks=1) for stage in layout.TRUNK]
    with (
        mock.patch.multiple(layout, TRUNK=stages, BOX_STAGE=layout.BOX_STAGE._replace(blocks=2)),
        mock.patch.object(trunk, "PROPOSALS", 6),
    ):
        torch.manual_seed(0)
        tensors = {
            name: torch.randn(shape) * 0.01 if len(shape) > 1 else torch.ones(shape)
            for name, shape in layout.expected_shapes().items()
        }
        tensors[layout.ANCHORS] = torch.arange(4.0, 28, 2)[:, None] * torch.tensor([-1, -1, 1, 1])
        yield load
