"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import click

from featshard.extract.settings import DEVICES, PRECISIONS

Command = TypeVar("Command", bound=Callable[..., object])
EXIT_SOME_FAILED = 3
PATH = click.Path(path_type=Path, readable=False)  # the jobs say what is wrong with a path
store_argument = click.argument("store", type=PATH)
device_option = click.option("--device", type=click.Choice(DEVICES), default="auto", show_default=True)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
_workers = click.option("--workers", type=click.IntRange(0), metavar="N", help="Ray workers; 0 stays in this process.")
_address = click.option(
    "--address", metavar="RAY_ADDRESS", help="Join this Ray cluster instead of starting a private one."
)
_precision = click.option("--precision", type=click.Choice(PRECISIONS), default="auto", show_default=True)


def placement_options(command: Command) -> Command:
    """Adds the parameters `workers`, `address`, `device` and `precision`."""
    return _workers(_address(device_option(_precision(command))))
