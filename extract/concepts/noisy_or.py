"""An image has a word if at least one of its regions does."""

import torch
from torch import Tensor
from torch.nn import functional

from featshard.store.layout.records import Arrays

SMALLEST_EVIDENCE = 1e-30


def instances(batch: Arrays, device: torch.device) -> tuple[Tensor, Tensor]:
    """A store's batch of regions or grids as (images, instances, channels), and which instances exist.
    Square roots and a common length keep a few strong channels from deciding every word."""
    features, counts = torch.from_numpy(batch["features"]).to(device), torch.from_numpy(batch["count"]).to(device)
    if features.dim() == 4:  # blocks of 2×2 cells, for a quarter of the work
        features = (
            functional.avg_pool2d(features.permute(0, 3, 1, 2), 2, ceil_mode=True).permute(0, 2, 3, 1).flatten(1, 2)
        )
        counts = torch.full_like(counts, features.shape[1])
    features, exists = features.float(), torch.arange(features.shape[1], device=device) < counts[:, None]
    return functional.normalize(features.abs().sqrt_().copysign_(features), dim=2), exists


def evidence(logits: Tensor, exists: Tensor) -> Tensor:
    """-log(1 - P) for each image and word. A sum of logarithms, where the product of the
    probabilities would round to 0 or 1."""
    log_absent = exists[:, None].float() @ functional.logsigmoid(-logits.float())
    return (-log_absent[:, 0]).clamp(min=SMALLEST_EVIDENCE)


def cross_entropy(evidences: Tensor, present: Tensor) -> Tensor:
    """For each image, summed over the words."""
    return torch.where(present, -torch.log(-torch.expm1(-evidences)), evidences).sum(dim=1)
