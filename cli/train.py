from pathlib import Path
from typing import Any

import click

from featshard.captioner.config import BASELINES, SIZES
from featshard.captioner.models.registry import DEFAULT_MODEL, MODELS
from featshard.cli.caption_options import caption_options
from featshard.cli.options import (
    PATH,
    allow_changed_option,
    cache_options,
    json_option,
    placement_options,
    set_option,
    store_or_url_argument,
)


class CommandWithModels(click.Command):
    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Models"):
            formatter.write_dl([(name, model.summary) for name, model in MODELS.items()])


@click.command("train", cls=CommandWithModels)
@store_or_url_argument
@caption_options
@allow_changed_option
@click.option("-o", "--output", "run", required=True, type=PATH, metavar="RUN", help="The run's folder.")
@click.option(
    "--model", type=click.Choice(MODELS), metavar="NAME", help=f"One of the models below.  [default: {DEFAULT_MODEL}]"
)
@click.option("--init", type=PATH, metavar="RUN", help="Fine-tune this trained run, which is left as it is.")
@set_option
@click.option(
    "--size",
    type=click.Choice(SIZES),
    help="small is for CPUs and small data sets.  [default: fitted to the device and data for transformer, else paper]",
)
@click.option("--xe-epochs", type=click.IntRange(1), metavar="N", help="At most this many epochs of cross-entropy.")
@click.option(
    "--scst-epochs", type=click.IntRange(0), metavar="N", help="At most this many epochs of self-critical training."
)
@click.option("--lr", type=float, metavar="X", help="The highest learning rate of cross-entropy training.")
@click.option("--scst-lr", type=float, metavar="X", help="The highest learning rate of self-critical training.")
@click.option("--batch-size", type=click.IntRange(1), metavar="N", help="Images in a batch, over all workers.")
@click.option(
    "--min-count",
    type=click.IntRange(1),
    metavar="N",
    help="How often a word must occur in the training split to enter the vocabulary.  "
    "[default: 5, or less for few captions]",
)
@click.option(
    "--baseline",
    type=click.Choice(BASELINES),
    help="What a self-critical sample must beat: the greedy caption, or the mean of the other samples.",
)
@click.option(
    "--seed", type=click.IntRange(0, 2**32), metavar="N", help="For the weights, the order and dropout.  [default: 0]"
)
@cache_options
@placement_options
@json_option
def command(store: str, captions: Path, run: Path, as_json: bool, **options: Any) -> None:
    """Train a captioner: cross-entropy, then self-critical training.

    The same command resumes, and a larger --xe-epochs or --scst-epochs gives a finished run more epochs. Epochs,
    learning rates and the batch size default to values that suit the model and the amount of data.
    """
    from featshard.cli.terminal import print_json, say, terminal_reporter
    from featshard.pipelines import train
    from featshard.store import FeatureStore

    features = FeatureStore.open(store, cache=options.pop("cache"), cache_gigabytes=options.pop("cache_gigabytes"))
    with terminal_reporter() as reporter:
        report = train(features, captions, run, reporter=reporter, **options)
    say(
        f"{run} keeps {report.best.stage} epoch {report.best.epoch}: validation CIDEr {report.best.cider:.3f}", err=True
    )
    if as_json:
        print_json(report)
