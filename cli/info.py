import os
from pathlib import Path

import click

from featshard.cli.options import json_option


@click.command("info")
@click.argument("location", metavar="STORE_OR_RUN")
@click.option("-v", "--verbose", is_flag=True, help="Add the folders, fields, recipes and settings.")
@json_option
def command(location: str, verbose: bool, as_json: bool) -> None:
    """Describe a store's images and groups, or a run's model and training."""
    from featshard.cli.summaries import say_run, say_store
    from featshard.cli.terminal import print_json
    from featshard.store.errors import NoStoreError
    from featshard.store.upkeep.summary import summarise

    try:
        store = summarise(location)
    except NoStoreError:
        from featshard.captioner.run_summary import is_run, summarise_run

        if not is_run(folder := Path(os.path.expanduser(location))):
            raise
        run = summarise_run(folder)
        return print_json(run) if as_json else say_run(run, verbose)
    return print_json(store) if as_json else say_store(store, verbose)
