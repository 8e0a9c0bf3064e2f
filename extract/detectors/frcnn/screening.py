"""Skips most of the box head for proposals that cannot be chosen.

A feature is the mean of four quarters, so one or two of them already estimate a proposal's score. The
proposals that are computed in full show how far off the estimates are on this very image. Any other is
dropped only if it would still miss the selection after a larger error than all of those. Every region
that is kept has its full feature.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from featshard.extract.detectors.frcnn.head import QUARTERS, Quarters

STAGES = ((0,), (0, 3), (0, 1, 2, 3))  # the quarters that each estimate uses; 0 and 3 lie diagonally
FULL = len(STAGES) - 1
FIRST_IN_FULL = 48
MORE_IN_FULL = 32
SAFETY = 1.25


def screen(
    quarters: Quarters,
    log_scores: Callable[[Tensor], Tensor],
    cut: Callable[[Tensor, Tensor], float],
    settle: Callable[[Tensor, Tensor], bool] = lambda boxes, features: False,
) -> tuple[Tensor, Tensor]:
    """The proposals that matter, in their order, and their features. `cut` is told such a pair and gives
    the score below which a further proposal would not change the selection. `settle` is told the last pair,
    and says whether it changed some of `quarters`, which may have lowered the cut."""
    count = len(quarters)
    estimates = torch.zeros(len(STAGES), count)
    stage = torch.full((count,), -1)

    def advance(wanted: Tensor, to: int) -> None:
        for step in range(to + 1):
            if len(boxes := wanted[stage[wanted] == step - 1]):
                estimates[step, boxes] = log_scores(quarters.mean(boxes, STAGES[step]))
                stage[boxes] = step

    def best_unfinished(how_many: int) -> Tensor:
        boxes = torch.nonzero(stage < FULL).flatten()
        return boxes[estimates[stage[boxes], boxes].argsort(descending=True, stable=True)[:how_many]]

    everything = torch.arange(count)
    advance(everything, 0)
    advance(best_unfinished(FIRST_IN_FULL), FULL)
    while True:
        finished = everything[stage == FULL]
        features = quarters.mean(finished, range(QUARTERS))
        hopeful = everything[stage < FULL]
        if len(hopeful):
            if not (lowest := cut(finished, features)) > 0:
                advance(best_unfinished(MORE_IN_FULL), FULL)
                continue
            margins = SAFETY * (estimates[:, finished] - estimates[FULL, finished]).abs().amax(dim=1)
            hopeful = hopeful[estimates[stage[hopeful], hopeful] + margins[stage[hopeful]] >= math.log(lowest)]
        if len(hopeful):
            # The better-known ones first: each can raise the cut, which spares others.
            furthest = int(stage[hopeful].max())
            advance(hopeful[stage[hopeful] == furthest], furthest + 1)
        elif not settle(finished, features):
            return finished, features
