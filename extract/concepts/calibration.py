"""Maps a word's raw score to its precision: the share of validation images, of those that score at
least as high, whose captions use the word."""

import numpy as np
import torch
from torch import Tensor

KNOTS = 48
# Imagined further images at the word's base rate. Without them, one lucky hit makes a rare word certain.
PRIOR_IMAGES = 5


def fit_calibration(scores: Tensor, present: Tensor) -> Tensor:
    """From (images, words): (2, words, knots), rising scores and their precisions."""
    ranked, order = scores.T.sort(dim=1, descending=True)
    hits = present.T.gather(1, order).cumsum(dim=1)
    base_rate = hits[:, -1:] / len(scores)
    precisions = (hits + PRIOR_IMAGES * base_rate) / (torch.arange(1, len(scores) + 1) + PRIOR_IMAGES)
    knots = torch.from_numpy(np.geomspace(len(scores), 1, KNOTS).round().astype(np.int64) - 1)
    return torch.stack([ranked[:, knots], precisions[:, knots].cummax(dim=1).values])


def calibrate(scores: Tensor, calibration: Tensor) -> Tensor:
    """(images, words), by linear interpolation between the knots."""
    knots, precisions = calibration.unbind()
    values = scores.T.contiguous()
    right = torch.searchsorted(knots, values).clamp(1, KNOTS - 1)
    low, high = knots.gather(1, right - 1), knots.gather(1, right)
    share = ((values - low) / (high - low).clamp(min=1e-12)).clamp(0, 1)
    return precisions.gather(1, right - 1).lerp(precisions.gather(1, right), share).T
