"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path

import click

from featshard.compute.resources import DEVICES, PRECISIONS

PATH = click.Path(path_type=Path, readable=False)  # the jobs say what is wrong with a path
store_argument = click.argument("store", type=PATH)
store_or_url_argument = click.argument("store")  # text: a path would lose one of a URL's slashes
output_store_option = click.option(
    "-o", "--output", "store", required=True, type=PATH, metavar="STORE", help="The store to make or add to."
)
device_option = click.option("--device", type=click.Choice(DEVICES), default="auto", show_default=True)
set_option = click.option("--set", "feature_set", metavar="NAME", help="Use this named set of the store's features.")
ignore_folders_option = click.option(
    "--ignore-folders", is_flag=True, help="Match a file's image names by file name alone, where the folders differ."
)
allow_changed_option = click.option(
    "--allow-changed", is_flag=True, help="Go on even if photographs have changed since extraction."
)
overwrite_option = click.option(
    "--overwrite",
    is_flag=True,
    help="Replace an output file even if featshard did not write it, or it has been edited.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
_workers = click.option("--workers", type=click.IntRange(0), metavar="N", help="Ray workers; 0 stays in this process.")
_address = click.option(
    "--address", metavar="RAY_ADDRESS", help="Join this Ray cluster instead of starting a private one."
)
precision_option = click.option("--precision", type=click.Choice(PRECISIONS), default="auto", show_default=True)


def placement_options[Command: Callable[..., object]](command: Command) -> Command:
    """Adds the parameters `workers`, `address`, `device` and `precision`."""
    return ray_options(device_option(precision_option(command)))


def ray_options[Command: Callable[..., object]](command: Command) -> Command:
    """Adds the parameters `workers` and `address`."""
    return _workers(_address(command))


def moved_weights_options[Command: Callable[..., object]](command: Command) -> Command:
    """Adds the parameters `detector_weights` and `backbone_weights`."""
    detector = click.option("--detector-weights", type=PATH, metavar="DIR", help="If local weights have moved.")
    return detector(click.option("--backbone-weights", type=PATH, help="Likewise.")(command))


def cache_options[Command: Callable[..., object]](command: Command) -> Command:
    """Adds the parameters `cache` and `cache_gigabytes`."""
    folder = click.option("--cache", type=PATH, metavar="DIR", help="Keep what comes from a store's URL here.")
    size = click.option("--cache-gigabytes", type=float, metavar="N", help="The cache's limit.  [default: 20]")
    return folder(size(command))
