from pathlib import Path
from typing import Any

import click

from featshard.cli.caption_options import caption_options
from featshard.cli.options import allow_changed_option, device_option, json_option, set_option, store_argument


@click.command("train-concepts")
@store_argument
@caption_options
@click.option(
    "--source",
    type=click.Choice(["regions", "grid"]),
    help="The features to learn from.  [default: grid, if the store has it]",
)
@click.option(
    "--words",
    type=click.IntRange(1, 1000),
    default=1000,
    show_default=True,
    help="How many of the most frequent words to detect.",
)
@allow_changed_option
@set_option
@device_option
@json_option
def command(store: Path, captions: Path, as_json: bool, **options: Any) -> None:
    """Train a detector of caption words, and write new concepts from the stored features."""
    from featshard.cli.figure_table import print_figures
    from featshard.cli.terminal import print_json, say, terminal_reporter
    from featshard.pipelines import train_concepts

    with terminal_reporter() as reporter:
        report = train_concepts(store, captions, reporter=reporter, **options)
    if as_json:
        print_json(report)
        return
    say(f"{report.version}: {report.words:,} words from {report.learned_from:,} images, written for {report.written:,}")
    both = report.validation, report.frequency_baseline
    rows = [
        [f"AP, {part}", *(f"{each.average_precision[part]:.3f}" for each in both)] for part in both[0].average_precision
    ]
    top_nouns = ["Precision, top 5 nouns", *(f"{each.top_nouns_precision:.3f}" for each in both)]
    print_figures([["Validation split", "Detector", "Frequency alone"], *rows, top_nouns])
