from functools import partial
from pathlib import Path

import click

from featshard.cli.options import json_option, store_argument


@click.command("verify")
@store_argument
@click.option("--repair", "repairing", is_flag=True, help="Drop damaged records, so that extract makes them again.")
@json_option
def command(store: Path, repairing: bool, as_json: bool) -> None:
    """Check every byte of a store, and name the images that damage affects."""
    from featshard.cli.terminal import print_json, say, say_list, terminal_reporter
    from featshard.pipelines.reporting import format_bytes
    from featshard.store.verify import repair, verify

    with terminal_reporter() as reporter:
        report = (repair if repairing else verify)(store, partial(reporter.progress, "Checking bytes"))
    if as_json:
        print_json(report)
    else:
        for damage in report.damage:
            say(f"{damage.file} {damage.problem}. Images that lost their {damage.group}: {len(damage.images):,}")
            say_list(damage.images)
        verdict = f"{len(report.damage):,} damaged" if report.damage else "all intact"
        say(f"{report.images:,} images, {format_bytes(report.bytes)} in {report.shards:,} shards: {verdict}.")
    if report.damage and repairing:
        say("The intact records are kept. Run `featshard extract` again to make the others.", err=True)
    elif report.damage:
        raise click.ClickException("Run `featshard verify --repair`, then `featshard extract` again.")
