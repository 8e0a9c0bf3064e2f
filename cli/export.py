from pathlib import Path
from typing import Any

import click

from featshard.cli.caption_options import reading_options
from featshard.cli.options import (
    PATH,
    allow_changed_option,
    format_option,
    json_option,
    overwrite_option,
    set_option,
    store_or_url_argument,
)


@click.command("export")
@store_or_url_argument
@format_option
@click.option("-o", "--output", required=True, type=PATH, help="A file; for npz, a folder.")
@click.option("--group", type=click.Choice(["regions", "grid"]), default="regions", show_default=True)
@set_option
@click.option("--captions", type=PATH, metavar="FILE", help="Export this Karpathy or COCO file's images, by its ids.")
@reading_options
@allow_changed_option
@overwrite_option
@json_option
def command(store: str, output: Path, as_json: bool, **options: Any) -> None:
    """Export a store's features for another tool's loader."""
    from featshard.cli.terminal import conclude, say, terminal_reporter
    from featshard.pipelines import export_features

    with terminal_reporter() as reporter:
        report = export_features(store, output, reporter=reporter, **options)
    if report.id_list:
        say(f"The images' names do not suit this format, so they are numbered: see {report.id_list}.", err=True)
    conclude(f"Exported {report.exported:,}, left out {report.left_out:,}", report, as_json)
