from pathlib import Path

import click

from featshard.cli.options import PATH, set_option, store_argument


@click.command("borrow-concepts")
@store_argument
@click.option("--from", "lender", required=True, type=PATH, metavar="STORE", help="The store that has the detector.")
@set_option
def command(store: Path, lender: Path, feature_set: str | None) -> None:
    """Write concepts with the detector that was trained on another store."""
    from featshard.cli.terminal import say, terminal_reporter
    from featshard.pipelines import borrow_concepts

    with terminal_reporter() as reporter:
        images = borrow_concepts(store, lender, feature_set=feature_set, reporter=reporter)
    say(f"{images:,} images have the concepts of {lender}'s detector.", err=True)
