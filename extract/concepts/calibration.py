"""Maps a word's raw score to its precision: of the validation images that score about the same, the
share whose captions use the word."""

import torch
from torch import Tensor

NEWTON_STEPS = 30
# Keeps a rare word, with a handful of validation images, near its raw probability.
PULL_TO_RAW = 5.0


def fit_calibration(evidences: Tensor, present: Tensor) -> Tensor:
    """From (images, words): for each word, the slope and offset of a logistic curve over its raw log odds."""
    log_odds = _log_odds(evidences.T.double())
    inputs = torch.stack([log_odds, torch.ones_like(log_odds)], dim=2)
    curves = raw = log_odds.new_tensor([1.0, 0.0]).expand(len(inputs), 2)
    for _ in range(NEWTON_STEPS):
        fitted = (inputs @ curves[..., None]).sigmoid()
        gradients = (inputs.mT @ (fitted - present.T[..., None].double()))[..., 0] + PULL_TO_RAW * (curves - raw)
        curvatures = inputs.mT @ (inputs * fitted * (1 - fitted)) + PULL_TO_RAW * torch.eye(2)
        step = torch.linalg.solve(curvatures, gradients)
        curves = curves - step / (2 * step.norm(dim=1, keepdim=True)).clamp(min=1)  # a full one can overshoot
    return curves.float()


def calibrate(evidences: Tensor, curves: Tensor) -> Tensor:
    return (_log_odds(evidences) * curves[:, 0] + curves[:, 1]).sigmoid()


def _log_odds(evidences: Tensor) -> Tensor:
    """They grow slowly where a word is beyond doubt, so that its few misses do not flatten the curve."""
    return torch.log(torch.expm1(evidences.clamp(max=5))) + torch.log(evidences.clamp(min=5) / 5)
