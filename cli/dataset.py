"""`featshard dataset`"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from featshard.cli.caption_options import caption_options
from featshard.cli.figure_table import print_figures
from featshard.cli.options import PATH, json_option, overwrite_option

if TYPE_CHECKING:
    from featshard.captioner.data.statistics import Statistics


@click.command("dataset")
@caption_options
@click.option("--store", type=PATH, metavar="STORE", help="Count only this store's images, split as `train` would.")
@click.option(
    "--min-count",
    type=click.IntRange(min=1),
    help="How often a word must occur in the training split to enter the vocabulary.  "
    "[default: 5, or less where that would leave over 3% of the words unknown]",
)
@click.option("--plot", type=PATH, metavar="PNG", help="Draw the caption lengths.")
@overwrite_option
@json_option
def command(
    store: Path | None, min_count: int | None, plot: Path | None, overwrite: bool, as_json: bool, **options: Any
) -> None:
    """Print a caption data set's splits, vocabulary and top words."""
    from featshard.captioner.data import load_dataset
    from featshard.captioner.data.statistics import describe
    from featshard.cli.terminal import print_json
    from featshard.store import FeatureStore
    from featshard.store.outputs import Output

    features = None if store is None else FeatureStore.open(store)
    output = None if plot is None else Output(plot, overwrite=overwrite, photographs_of=features)
    dataset = load_dataset(store=features, **options)
    for note in dataset.notes():
        click.echo(note, err=True)
    statistics = describe(dataset, min_count)
    if output is not None:
        from featshard.captioner.data.length_plot import plot_lengths

        plot_lengths(statistics, output)
    if as_json:
        print_json(statistics)
    else:
        _print(statistics)


def _print(statistics: "Statistics") -> None:
    rows = [["Split", "Images", "Captions", "Mean words", "Outside vocabulary"]]
    for name, split in statistics.splits.items():
        sizes = [f"{split.images:,}", f"{split.captions:,}"]
        rows.append([name, *sizes, f"{split.mean_length:.1f}", f"{split.unknown_share:.1%}"])
    print_figures(rows)
    click.echo(
        f"\nVocabulary: {statistics.vocabulary:,} of the training split's {statistics.distinct_words:,} "
        f"distinct words (minimum count {statistics.min_count})"
    )
    click.echo("Top words: " + ", ".join(f"{word} ({count:,})" for word, count in statistics.top_words.items()))
