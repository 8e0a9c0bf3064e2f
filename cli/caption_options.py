"""The options of every command that reads a caption data set."""

import click

from featshard.cli.options import PATH, Command

_captions = click.option(
    "--captions",
    required=True,
    type=PATH,
    metavar="FILE",
    help="Karpathy or COCO JSON, a Flickr token file, or CSV, TSV or JSON Lines with image and caption.",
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
ignore_folders_option = click.option(
    "--ignore-folders", is_flag=True, help="Match images by file name where the folders in their names differ."
)


def caption_options(command: Command) -> Command:
    """Adds the parameters `captions`, `splits` and `allow_unmatched` of `load_dataset`."""
    return _captions(_splits(_allow_unmatched(command)))
