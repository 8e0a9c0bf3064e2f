"""Seeded weights that keep a deep network's activations in a natural range."""

import safetensors.torch
import timm
import torch


def seeded_timm(name):
    torch.manual_seed(0)
    model = timm.create_model(name, zero_init_last=False)
    for layer_name, layer in model.named_modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            ends_branch = layer_name.endswith("bn3")
            torch.nn.init.uniform_(layer.weight, *((0.1, 0.3) if ends_branch else (0.8, 1.2)))
            torch.nn.init.uniform_(layer.bias, -0.1, 0.1)
            layer.momentum = 1
    with torch.no_grad():
        model.train()(torch.randn(4, 3, 64, 64))
    return model.eval()


def save_seeded_timm(name, path):
    safetensors.torch.save_model(seeded_timm(name), str(path))
    return path
