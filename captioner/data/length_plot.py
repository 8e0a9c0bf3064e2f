"""Draws the distribution of caption lengths."""

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from featshard.captioner.data.statistics import Statistics
from featshard.store.errors import FeatshardError
from featshard.store.outputs import Output

_FORMATS = (".png", ".svg", ".pdf")


def plot_lengths(statistics: Statistics, output: Output) -> None:
    if output.path.suffix.lower() not in _FORMATS:
        raise FeatshardError(f"{output.path}: the plot's name must end in one of {', '.join(_FORMATS)}.")
    figure = Figure(figsize=(7, 4), dpi=150, layout="constrained")
    axes = figure.subplots()
    for name, split in statistics.splits.items():
        if split.captions:
            lengths = range(min(split.lengths), max(split.lengths) + 1)
            shares = [split.lengths.get(length, 0) / split.captions for length in lengths]
            axes.plot(lengths, shares, marker="o", markersize=3, label=f"{name} ({split.captions:,} captions)")
    axes.set(xlabel="Words in a caption", ylabel="Share of the split's captions", ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(xmax=1))
    axes.grid(alpha=0.3)
    axes.legend()
    with output.draft() as draft:
        figure.savefig(draft)
