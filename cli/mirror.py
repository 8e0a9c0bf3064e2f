from functools import partial
from pathlib import Path

import click

from featshard.cli.options import json_option, output_store_option


@click.command("mirror")
@click.argument("url")
@output_store_option
@click.option("--verify", is_flag=True, help="Check the shards that are here, and fetch damaged ones again.")
@json_option
def command(url: str, store: Path, verify: bool, as_json: bool) -> None:
    """Copy a served store, fetching only the shards that are missing. The token is FEATSHARD_TOKEN."""
    from featshard.cli.terminal import print_json, say, terminal_reporter
    from featshard.pipelines.reporting import format_bytes
    from featshard.store.upkeep.mirror import mirror

    with terminal_reporter() as reporter:
        report = mirror(url, store, verify=verify, on_progress=partial(reporter.progress, "Fetching bytes"))
    fetched = f"{report.shards_fetched:,} shards, {format_bytes(report.bytes_fetched)}"
    say(f"{store} has {report.images:,} images. Fetched {fetched}.", err=True)
    if as_json:
        print_json(report)
