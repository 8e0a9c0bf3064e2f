from pathlib import Path
from typing import Any

import click

from featshard.captioner.config import BASELINES, SIZES
from featshard.captioner.models.registry import MODELS
from featshard.cli.caption_options import caption_options
from featshard.cli.options import (
    PATH,
    allow_changed_option,
    cache_options,
    json_option,
    placement_options,
    store_or_url_argument,
)


@click.command("train")
@store_or_url_argument
@caption_options
@allow_changed_option
@click.option("--model", required=True, type=click.Choice(MODELS))
@click.option("-o", "--output", "run", required=True, type=PATH, metavar="RUN", help="The run's folder.")
@click.option("--set", "feature_set", metavar="NAME", help="Train on the groups NAME.regions, NAME.grid and so on.")
@click.option(
    "--size",
    type=click.Choice(SIZES),
    default="paper",
    show_default=True,
    help="small is for processors and small data sets.",
)
@click.option("--xe-epochs", type=click.IntRange(1), metavar="N", help="At most this many epochs of cross-entropy.")
@click.option("--scst-epochs", type=click.IntRange(0), metavar="N", help="And this many of self-critical training.")
@click.option("--baseline", type=click.Choice(BASELINES), help="For the reward.  [default: greedy; mean for small]")
@click.option("--seed", type=click.IntRange(0, 2**32), default=0, show_default=True, metavar="N")
@cache_options
@placement_options
@json_option
def command(store: str, captions: Path, run: Path, as_json: bool, **options: Any) -> None:
    """Train a captioner: cross-entropy, then self-critical training. The same command resumes."""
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
