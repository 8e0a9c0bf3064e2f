"""Options that several commands share."""

from pathlib import Path

import click

from featshard.extract.settings import DEVICES

PATH = click.Path(path_type=Path, readable=False)  # the jobs say what is wrong with a path
store_argument = click.argument("store", type=PATH)
device_option = click.option("--device", type=click.Choice(DEVICES), default="auto", show_default=True)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
