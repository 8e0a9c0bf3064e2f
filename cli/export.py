from pathlib import Path
from typing import Any

import click

from featshard.cli.caption_options import reading_options
from featshard.cli.options import (
    PATH,
    allow_changed_option,
    json_option,
    overwrite_option,
    set_option,
    store_or_url_argument,
)
from featshard.store.formats import EXPORT_FORMATS


@click.command("export")
@store_or_url_argument
@click.option(
    "--format",
    required=True,
    type=click.Choice(EXPORT_FORMATS, case_sensitive=False),
    help="parquet and npy take any group. The others are the files of captioning tools, and take regions.",
)
@click.option("-o", "--output", required=True, type=PATH, help="A file; for npz, a folder.")
@click.option("--group", default="regions", show_default=True, metavar="GROUP", help="As `featshard info` lists it.")
@set_option
@click.option("--captions", type=PATH, metavar="FILE", help="Export only this file's images, by its ids for tools.")
@reading_options
@allow_changed_option
@overwrite_option
@json_option
def command(store: str, output: Path, as_json: bool, **options: Any) -> None:
    """Export a store's features as Parquet or NumPy files, or for another tool's loader."""
    from featshard.cli.terminal import conclude, say, terminal_reporter
    from featshard.pipelines import export_features

    with terminal_reporter() as reporter:
        report = export_features(store, output, reporter=reporter, **options)
    if report.id_list:
        say(f"The output knows the images by number, and {report.id_list} says which is which.", err=True)
    conclude(f"Exported {report.exported:,}, left out {report.left_out:,}", report, as_json)
