"""The option of every command that writes a file or folder other than a store or a run."""

import click

overwrite_option = click.option(
    "--overwrite",
    is_flag=True,
    help="Replace an output file even if featshard did not write it, or it has been edited.",
)
