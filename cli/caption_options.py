"""The options of every command that reads a caption data set."""

from collections.abc import Callable

import click

from featshard.cli.options import PATH, ignore_folders_option

_captions = click.option(
    "--captions",
    required=True,
    type=PATH,
    metavar="FILE",
    help="JSON (Karpathy's, COCO's or other), JSON Lines, CSV, TSV, Parquet, a Flickr token file, "
    "or a folder with a .txt file for each image.",
)
_splits = click.option(
    "--splits",
    type=PATH,
    metavar="DIR",
    help="Folder with train.txt, val.txt and test.txt, or Flickr's three lists. "
    "Without it, splits come from the caption file, or else from a hash of each image's name.",
)
_allow_unmatched = click.option(
    "--allow-unmatched",
    is_flag=True,
    help="Go on even if the store lacks more than a quarter of the caption file's images.",
)
_image_column = click.option(
    "--image-column", metavar="NAME", help="The column or key that names the image, if it is not found by itself."
)
_caption_column = click.option(
    "--caption-column", metavar="NAME", help="The column or key with the captions, if it is not found by itself."
)


def column_options[Command: Callable[..., object]](command: Command) -> Command:
    """Adds the parameters `image_column` and `caption_column`."""
    return _image_column(_caption_column(command))


def reading_options[Command: Callable[..., object]](command: Command) -> Command:
    """Adds the column options and `ignore_folders`."""
    return column_options(ignore_folders_option(command))


def caption_options[Command: Callable[..., object]](command: Command) -> Command:
    """Adds `captions`, `splits`, `allow_unmatched` and the reading options: parameters of `load_dataset`."""
    return _captions(_splits(reading_options(_allow_unmatched(command))))
