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
@click.option("--keep-old-ids", is_flag=True, help="Keep the old ids of images that have moved out of these folders.")
@click.option("--yes", is_flag=True, help="Do not ask first.")
@json_option
def command(
    store: str, images: tuple[str, ...], from_list: Path | None, keep_old_ids: bool, yes: bool, as_json: bool
) -> None:
    """Erase images, or whole folders of them, from every file of a store.

    Your own photographs are never deleted. The copy that the service kept of an upload is.
    Trained runs, exports and copies of the store keep what they have.
    """
    from featshard.cli.terminal import ask_or_stop, conclude, say, say_list, terminal_reporter
    from featshard.pipelines import remove

    def confirm(planned: "RemovalReport") -> bool:
        lists = {
            "Images to remove": planned.removed,
            "Of those, found by an old id": [f"{old} is now {new}" for old, new in planned.found_by_old_id.items()],
            "Old ids to erase, whose images have moved and stay": [
                f"{old} is now {new}" for old, new in planned.erased_old_ids.items()
            ],
            "Uploaded files to delete": planned.uploads,
            "Other ids with the same content, which stay and keep its features": planned.same_content,
            "Names that fit nothing": [] if yes else [each.id for each in planned.failures],
        }
        with reporter.paused():
            for title, names in lists.items():
                if names:
                    say(f"{title}: {len(names):,}", err=True)
                    say_list(names, err=True)
            if not yes:
                ask_or_stop("Remove them for good?", "Nothing was removed.")
        return True

    if not (images or from_list):
        raise click.UsageError("Name the images or folders to remove, or give --from-list.")
    with terminal_reporter() as reporter:
        report = remove(
            store, images, from_list=from_list, keep_old_ids=keep_old_ids, confirm=confirm, reporter=reporter
        )
    old_ids = f", old ids erased {len(report.erased_old_ids):,}" if report.erased_old_ids else ""
    conclude(f"Removed {len(report.removed):,}{old_ids}", report, as_json)
