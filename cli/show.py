from pathlib import Path
from typing import Any

import click

from featshard.cli.options import PATH, overwrite_option, set_option, store_argument


@click.command("show")
@store_argument
@click.argument("image")
@click.option("-o", "--output", required=True, type=PATH, metavar="PICTURE", help="A .png, .jpg or .webp to write.")
@click.option("--labels", type=click.IntRange(0), default=12, show_default=True, help="How many boxes to name.")
@click.option("--original", type=PATH, metavar="FILE", help="The image's file, if it has moved.")
@set_option
@overwrite_option
def command(store: Path, image: str, output: Path, **options: Any) -> None:
    """Draw an image's boxes, labels and concepts. IMAGE is an id, file name, stem or COCO number."""
    from featshard.pipelines import show

    show(store, image, output, **options)
