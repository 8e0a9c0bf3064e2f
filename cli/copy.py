from pathlib import Path
from typing import Any

import click

from featshard.cli.options import PATH, json_option, output_store_option


@click.command("copy")
@click.argument("sources", nargs=-1, required=True, metavar="STORE...")
@output_store_option
@click.option("--from-list", type=PATH, metavar="FILE", help="Copy only the images that this file names, one a line.")
@click.option("--features", metavar="GROUPS", help="Copy only these groups or sets, such as regions,global.")
@click.option("--set", "feature_set", metavar="NAME", help="Keep these features beside others, as NAME.grid and so on.")
@click.option("--name", help="Put NAME/ before the ids of the copied images.")
@click.option("--replace", is_flag=True, help="Where an id stands for two pictures, take that of the last source.")
@json_option
def command(sources: tuple[str, ...], store: Path, as_json: bool, **options: Any) -> None:
    """Copy or merge stores, or take a subset, without running a model.

    A source is a folder or a service's URL, and may be written to meanwhile. The same command resumes.
    """
    from featshard.cli.terminal import conclude, terminal_reporter
    from featshard.pipelines import copy
    from featshard.pipelines.reporting import format_bytes
    from featshard.store.wording import counted

    with terminal_reporter() as reporter:
        report = copy(sources, store, reporter=reporter, **options)
    images = f"{store} has {counted(report.images, 'image')}: new {report.new:,}, replaced {report.replaced:,}."
    conclude(f"{images} Copied {format_bytes(report.bytes)}", report, as_json)
