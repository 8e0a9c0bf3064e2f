from pathlib import Path
from typing import Any

import click

from featshard.cli.options import PATH, ignore_folders_option, json_option, store_argument


@click.command("link")
@store_argument
@click.argument("sources", nargs=-1, required=True, type=PATH, metavar="FOLDER...")
@click.option("--name", help="Begin the new ids with this instead of the folder's name.")
@ignore_folders_option
@json_option
def command(store: Path, sources: tuple[Path, ...], as_json: bool, **options: Any) -> None:
    """Link imported features to their photographs.

    Then `show`, the web page and `extract --set` work on them. The same command resumes.
    """
    from featshard.cli.terminal import conclude, terminal_reporter
    from featshard.pipelines import link

    with terminal_reporter() as reporter:
        report = link(store, sources, reporter=reporter, **options)
    conclude(f"Linked {report.linked:,}, found no photograph for {len(report.not_found):,}", report, as_json)
