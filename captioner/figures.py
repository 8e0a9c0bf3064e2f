"""Pictures of what a model looked at, and of several models' captions."""

import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from featshard.captioner.explanation import WordView

COLUMNS = 6
SHEET_COLUMNS = 3
LINE_LENGTH = 54
_PLAIN: dict[str, Any] = {"parse_math": False, "fontsize": 9}  # a caption's dollar signs are not formulas


def draw_attention(
    photo: NDArray[np.uint8], words: Sequence[WordView], concepts: Mapping[str, float], path: Path
) -> None:
    """One panel for each word; below them, the words' and the concepts' probabilities."""
    rows = -(-len(words) // COLUMNS)
    figure = Figure(figsize=(2.1 * COLUMNS, 2.0 * rows + 2.6), dpi=100, layout="constrained")
    halves = figure.add_gridspec(2, 1, height_ratios=[2.0 * rows, 2.6])
    panels, charts = figure.add_subfigure(halves[0]), figure.add_subfigure(halves[1])
    extent = (0, photo.shape[1], photo.shape[0], 0)
    for index, (word, _, heat, _) in enumerate(words, 1):
        axes = panels.add_subplot(rows, COLUMNS, index)
        axes.imshow(photo, extent=extent)
        if heat is not None:
            veil = np.zeros((*heat.shape, 4))
            veil[..., 3] = 0.85 * (1 - heat / heat.max(initial=1e-12))
            axes.imshow(veil, extent=extent, interpolation="bilinear")
        axes.set_title(word, **_PLAIN)
        axes.axis("off")
    of_words, *of_concepts = map(charts.add_subplot, (131, 132, 133) if concepts else (111,))
    _bars(of_words, "Word probability", [each.word for each in words], [each.probability for each in words])
    if concepts:
        detected, attended = of_concepts
        _bars(detected, "Concept probability", list(concepts), list(concepts.values()))
        weights = np.array([each.concept_weights[: len(concepts)] for each in words])
        attended.imshow(weights.T, vmin=0, vmax=1, cmap="Blues", aspect="auto")
        attended.set_xticks(range(len(words)), [each.word for each in words], rotation=60, **_PLAIN)
        attended.set_yticks(range(len(concepts)), list(concepts), **_PLAIN)
        attended.set_title("Attention on concepts", **_PLAIN)
    figure.savefig(path)


def draw_sheet(photos: Sequence[NDArray[np.uint8]], captions: Sequence[Sequence[tuple[str, str]]], path: Path) -> None:
    """Under each photograph, its (run, caption) pairs."""
    columns, rows = min(SHEET_COLUMNS, len(photos)), -(-len(photos) // SHEET_COLUMNS)
    figure = Figure(figsize=(4.2 * columns, (2.8 + 0.32 * len(captions[0])) * rows), dpi=100, layout="constrained")
    for index, (photo, pairs) in enumerate(zip(photos, captions, strict=True), 1):
        axes = figure.add_subplot(rows, columns, index, xticks=[], yticks=[])
        axes.imshow(photo)
        lines = [textwrap.fill(f"{run}: {caption}", LINE_LENGTH, subsequent_indent="    ") for run, caption in pairs]
        axes.set_xlabel("\n".join(lines), multialignment="left", **_PLAIN)
    figure.savefig(path)


def _bars(axes: Any, title: str, labels: Sequence[str], values: Sequence[float]) -> None:
    axes.bar(range(len(labels)), values)
    axes.set_xticks(range(len(labels)), labels, rotation=60, **_PLAIN)
    axes.set_ylim(0, 1)
    axes.set_title(title, **_PLAIN)
