from functools import partial

import click

from featshard.cli.options import json_option


@click.command("mirror")
@click.argument("source")
@click.option("-o", "--output", "store", required=True, metavar="STORE", help="The copy to make or bring up to date.")
@click.option("--verify", is_flag=True, help="Check the shards that are here, and fetch damaged ones again.")
@json_option
def command(source: str, store: str, verify: bool, as_json: bool) -> None:
    """Copy a store, fetching only the shards that are missing. A service's token is FEATSHARD_TOKEN."""
    from featshard.cli.terminal import print_json, say, terminal_reporter
    from featshard.pipelines.reporting import format_bytes
    from featshard.store.upkeep.mirror import mirror

    with terminal_reporter() as reporter:
        report = mirror(source, store, verify=verify, on_progress=partial(reporter.progress, "Fetching bytes"))
    fetched = f"{report.shards_fetched:,} shards, {format_bytes(report.bytes_fetched)}"
    say(f"{store} has {report.images:,} images. Fetched {fetched}.", err=True)
    if as_json:
        print_json(report)
