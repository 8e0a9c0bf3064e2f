"""Loads the backbone that makes the grid."""

from typing import Any

import timm
import torch

from featshard.compute.initialisation import WithoutInitialisation
from featshard.compute.runtime import Runtime
from featshard.extract.backbones.resnet import GRID_SIDE, SQUARE_SIDE, BackboneRecipe
from featshard.extract.backbones.resnet_network import FastResNet, has_resnet_layout
from featshard.extract.checkpoints import check_fit, read_tensors
from featshard.extract.weights import WeightsError


def load_backbone(recipe: BackboneRecipe, runtime: Runtime) -> FastResNet:
    path = recipe.weights.here()
    if not timm.is_model(recipe.architecture):
        raise WeightsError(f"{recipe.origin} is a {recipe.architecture}, which this release of timm lacks.")
    arguments: dict[str, Any] = recipe.arguments | {"num_classes": 0}
    with WithoutInitialisation():
        model: Any = timm.create_model(recipe.architecture, **arguments).eval()
    # The classifier is not used, so weights tuned for any number of classes fit.
    classifier = f"{model.pretrained_cfg.get('classifier')}."
    tensors = {name: tensor for name, tensor in read_tensors(path).items() if not name.startswith(classifier)}
    check_fit(path, recipe.architecture, tensors, {name: each.shape for name, each in model.state_dict().items()})
    model.load_state_dict(tensors, strict=False)
    if not has_resnet_layout(model):
        _check_grid(model, recipe)
    return FastResNet(model, recipe.mean, recipe.std, runtime)


def _check_grid(model: Any, recipe: BackboneRecipe) -> None:
    try:
        with torch.inference_mode():
            shape = model.forward_features(torch.zeros(1, 3, SQUARE_SIDE, SQUARE_SIDE)).shape
    except (AssertionError, RuntimeError):  # it takes only one size of input
        shape = None
    if shape != (1, recipe.channels, GRID_SIDE, GRID_SIDE):
        raise WeightsError(f"{recipe.architecture} gives no {GRID_SIDE}×{GRID_SIDE} grid. Choose a ResNet.")
