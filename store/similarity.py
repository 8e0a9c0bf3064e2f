"""How alike two boxes, or two vectors, are."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

MATCHING_IOU = 0.9


def box_iou(first: NDArray[Any], second: NDArray[Any]) -> NDArray[Any]:
    """(n, m) intersections over unions. Equal boxes give 1 even when they have no area."""
    ours, theirs = first[:, None], second[None]
    sides = np.minimum(ours[..., 2:], theirs[..., 2:]) - np.maximum(ours[..., :2], theirs[..., :2])
    shared = sides.clip(min=0).prod(axis=-1)
    union = (ours[..., 2:] - ours[..., :2]).prod(axis=-1) + (theirs[..., 2:] - theirs[..., :2]).prod(axis=-1) - shared
    return np.where((ours == theirs).all(axis=-1), 1, shared / union.clip(min=1e-12))


def cosines(first: NDArray[Any], second: NDArray[Any]) -> NDArray[Any]:
    """One for each vector along the last axis; none if the shapes differ. Two zero vectors agree."""
    if first.shape != second.shape or not first.size:
        return np.empty(0)
    ours, theirs = (side.reshape(-1, side.shape[-1]).astype(np.float32) for side in (first, second))
    our_norms, their_norms = np.sqrt(np.vecdot(ours, ours)), np.sqrt(np.vecdot(theirs, theirs))
    ratios = np.vecdot(ours, theirs) / (our_norms * their_norms).clip(min=1e-30)
    return np.where(our_norms + their_norms == 0, 1, ratios.clip(-1, 1))
