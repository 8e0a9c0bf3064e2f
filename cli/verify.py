from functools import partial

import click

from featshard.cli.options import json_option, store_or_url_argument


@click.command("verify")
@store_or_url_argument
@json_option
def command(store: str, as_json: bool) -> None:
    """Check every byte of a store, and name the images that damage affects."""
    from featshard.cli.terminal import print_json, say, say_damage, terminal_reporter
    from featshard.pipelines.reporting import format_bytes
    from featshard.store.upkeep.verify import verify

    with terminal_reporter() as reporter:
        report = verify(store, partial(reporter.progress, "Checking bytes"))
    if as_json:
        print_json(report)
    else:
        say_damage(report.damage)
        verdict = f"{len(report.damage):,} files damaged" if report.damage else "all intact"
        say(f"{report.images:,} images, {format_bytes(report.bytes)} in {report.shards:,} shards: {verdict}.")
    if report.damage:
        raise click.ClickException("The store is damaged. `featshard repair` mends it.")
