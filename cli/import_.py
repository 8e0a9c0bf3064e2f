from pathlib import Path
from typing import Any

import click

from featshard.cli.caption_options import column_options
from featshard.cli.options import PATH, json_option, output_store_option
from featshard.store.formats import IMPORT_FORMATS


@click.command("import")
@click.argument("files", nargs=-1, required=True, type=PATH)
@click.option(
    "--format", type=click.Choice(IMPORT_FORMATS, case_sensitive=False), help="By default, as the files show."
)
@output_store_option
@click.option("--detector", metavar="NAME", help="What made them, so that others are not mixed in.  [default: unknown]")
@click.option("--labels", type=PATH, metavar="DIR", help="For lxmert: objects_vocab.txt and attributes_vocab.txt.")
@click.option("--captions", type=PATH, metavar="FILE", help="Turn this Karpathy or COCO file's ids into file names.")
@column_options
@click.option("--images", type=PATH, metavar="DIR", help="Link the features to the photographs in this folder.")
@click.option("--name", help="Begin the ids with this.")
@click.option("--replace", is_flag=True, help="Let these rows take over ids that the store has.")
@json_option
def command(files: tuple[Path, ...], store: Path, as_json: bool, **options: Any) -> None:
    """Import another tool's feature files into a store. The same command resumes."""
    from featshard.cli.terminal import conclude, terminal_reporter
    from featshard.pipelines import import_features

    with terminal_reporter() as reporter:
        report = import_features(files, store, reporter=reporter, **options)
    linked = f", linked {report.linked:,}" if options["images"] else ""
    conclude(f"Imported {report.imported:,}, cached {report.cached:,}{linked}", report, as_json)
