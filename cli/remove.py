from pathlib import Path
from typing import TYPE_CHECKING

import click

from featshard.cli.options import PATH, json_option, store_or_url_argument

if TYPE_CHECKING:
    from featshard.pipelines.extraction.removing import RemovalReport


@click.command("remove")
@store_or_url_argument
@click.argument("images", nargs=-1)
@click.option("--from-list", type=PATH, metavar="FILE", help="Remove the images or folders in this file, one a line.")
@click.option("--yes", is_flag=True, help="Do not ask first.")
@json_option
def command(store: str, images: tuple[str, ...], from_list: Path | None, yes: bool, as_json: bool) -> None:
    """Erase images, or whole folders of them, from every file of a store.

    Your own photographs are never deleted. The copy that the service kept of an upload is.
    Trained runs, exports and copies of the store keep what they have.
    """
    from featshard.cli.terminal import conclude, say, say_list, terminal_reporter
    from featshard.pipelines import remove

    def confirm(planned: "RemovalReport") -> bool:
        lists = {
            "Images to remove": planned.removed,
            "Uploaded files to delete": planned.uploads,
            "Other ids with the same content, which stay and keep its features": planned.same_content,
            "Names that fit nothing": [] if yes else [each.id for each in planned.failures],
        }
        with reporter.paused():
            for title, names in lists.items():
                if names:
                    say(f"{title}: {len(names):,}", err=True)
                    say_list(names, err=True)
            try:
                return yes or click.confirm("Remove them for good?", err=True)
            except click.Abort:  # also when there is nobody to ask
                raise click.ClickException("Nothing was removed. --yes removes without asking.") from None

    if not (images or from_list):
        raise click.UsageError("Name the images or folders to remove, or give --from-list.")
    with terminal_reporter() as reporter:
        report = remove(store, images, from_list=from_list, confirm=confirm, reporter=reporter)
    conclude(f"Removed {len(report.removed):,}", report, as_json)
