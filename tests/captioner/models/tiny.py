"""Models and features that are small enough to check by brute force."""

import torch

from featshard.captioner.config import Inputs
from featshard.captioner.models.registry import family_of


def tiny_model(name, tokens=9, seed=0, **options):
    torch.manual_seed(seed)
    channels = {"regions": 7, "grid": 11, "global": 11}
    inputs = Inputs(tokens=tokens, channels=channels, labels=4, grid_shape=(3, 3), concept_rows=[4, 5, tokens])
    sizes = {"embedding": 5, "hidden": 6, "attention": 4}
    if name == "transformer":
        sizes = {"width": 8, "layers": 2, "heads": 2, "feed_forward": 5}
    model = family_of(name)(name=name, **sizes, **options).build(inputs).double()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.7)
    model.adapt_to(tiny_features(tokens))
    return model


def tiny_features(tokens=9):
    """Three images: a full one, one with padding, and one with no region and no concept."""
    torch.manual_seed(1)
    shapes = {"regions": (3, 4, 7), "grid_at_boxes": (3, 4, 11), "grid": (3, 9, 11), "global": (3, 11)}
    return {name: torch.randn(shape).double() for name, shape in shapes.items()} | {
        "region_mask": torch.arange(4) < torch.tensor([4, 2, 0])[:, None],
        "labels": torch.randint(4, (3, 4)),
        "concepts": torch.tensor([[4, 5, tokens, 4, 5], [tokens, 4, -1, -1, -1], [-1] * 5]),
    }
