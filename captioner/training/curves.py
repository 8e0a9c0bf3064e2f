"""Draws a run's training curves."""

import io
from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from featshard.captioner.training.checkpoint import Epoch

TITLES = {"xe": "Cross-entropy for each token", "scst": "Mean CIDEr-D reward"}


def draw_curves(history: Sequence[Epoch]) -> bytes:
    figure = Figure(figsize=(11, 3.2), dpi=110, layout="constrained")
    *of_stages, validation = figure.subplots(1, 3)
    for axes, (stage, title), colour in zip(of_stages, TITLES.items(), ("C0", "C1"), strict=True):
        epochs = {number: epoch for number, epoch in enumerate(history, 1) if epoch.stage == stage}
        axes.plot(list(epochs), [epoch.train for epoch in epochs.values()], "o-", color=colour)
        axes.set_title(title)
        validation.plot(list(epochs), [epoch.cider for epoch in epochs.values()], "o-", color=colour, label=stage)
    validation.set_title("Validation CIDEr")
    validation.legend()
    for axes in figure.axes:
        axes.set_xlabel("Epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
    picture = io.BytesIO()
    figure.savefig(picture, format="png")
    return picture.getvalue()
