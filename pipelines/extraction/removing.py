"""The remove job."""

import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial

from featshard.pipelines.extraction.kept_uploads import delete_uploads, kept_files
from featshard.pipelines.reporting import Reporter
from featshard.store.backends.opening import Location
from featshard.store.errors import FeatshardError, NotFoundError
from featshard.store.name_lists import read_name_list
from featshard.store.names import escaped
from featshard.store.selection import Selection
from featshard.store.snapshot import Failure
from featshard.store.upkeep.removal import Removal
from featshard.store.wording import examples
from featshard.store.writer import StoreWriter, open_writer

Name = str | int | os.PathLike[str]


@dataclass(frozen=True)
class RemovalReport:
    removed: list[str]  # ids, also of inputs that only ever failed
    same_content: list[str]  # other ids, which stay, and so do the features that they share
    uploads: list[str]  # the files that a service had kept
    failed: int
    failures: list[Failure]  # names that fit nothing
    seconds: float = 0
    found_by_old_id: dict[str, str] = field(default_factory=dict)  # old id -> the image that it names, which goes
    erased_old_ids: dict[str, str] = field(default_factory=dict)  # old id in a folder -> its image, which stays


def remove(
    store: Location,
    images: Name | Iterable[Name] = (),
    *,
    from_list: str | os.PathLike[str] | None = None,
    keep_old_ids: bool = False,
    confirm: Callable[[RemovalReport], bool] = lambda planned: True,
    reporter: Reporter | None = None,
) -> RemovalReport:
    """Erase images, or folders of them, from every file of `store`. Their photographs stay, unless they were uploaded.

    `confirm` is shown what would go, and can refuse. It is an error if a name is ambiguous, or if none fits."""
    started, reporter = time.monotonic(), reporter or Reporter()
    given = [images] if isinstance(images, str | int | os.PathLike) else images
    names = [*map(str, given), *([] if from_list is None else read_name_list(from_list))]
    if not names:
        raise FeatshardError("Name the images or folders to remove, or give a file of names with --from-list.")
    with open_writer(store) as writer:
        chosen = Selection(writer.at_opening, dict.fromkeys(names), to_erase=True, with_old_ids=not keep_old_ids)
        unknown = [escaped(name) for name in chosen.unknown]
        if writer.removal_was_interrupted:
            writer.finish_erasing()
            reporter.message("Finished a removal that had been interrupted.")
        if not (chosen.positions or chosen.failed or chosen.old_slots):
            if writer.removal_was_interrupted:
                reporter.message(f"The store now has no image or folder called {examples(unknown)}.")
                return RemovalReport([], [], [], 0, [], time.monotonic() - started)
            raise NotFoundError(f"{writer.location} has no image or folder called {examples(unknown)}.")
        removal = Removal(writer.at_opening, chosen.positions, chosen.failed, chosen.old_slots)
        report = RemovalReport(
            removed=list(dict.fromkeys([*removal.ids, *sorted(chosen.failed)])),
            same_content=removal.same_content(),
            uploads=sorted(escaped(str(file)) for file in kept_files(removal, writer.manifest)),
            failed=len(unknown),
            failures=[Failure(name, name, "the store has no such image or folder") for name in unknown],
            found_by_old_id=chosen.found_by_old_id,
            erased_old_ids=removal.old_ids(),
        )
        planning = time.monotonic() - started
        if not confirm(report):
            raise FeatshardError("Nothing was removed.")
        started = time.monotonic()
        carry_out(removal, writer, reporter)
        if any((path := source.path_of(id_)) and os.path.exists(path) for id_, source, _ in removal.files()):
            reporter.message("The photographs themselves stay, so extracting their folder again would add them again.")
    return replace(report, seconds=planning + time.monotonic() - started)


def carry_out(removal: Removal, writer: StoreWriter, reporter: Reporter) -> None:
    """The uploads go first, since afterwards nothing would say where they are."""
    delete_uploads(kept_files(removal, writer.manifest), writer.manifest)
    try:
        removal.carry_out(writer, partial(reporter.progress, "Erasing from shards"))
    finally:
        if writer.manifest.is_erasing:
            reporter.message(
                "The images are no longer listed, but some files of the store still hold their features. "
                "The next job that writes to it erases those, and so does the same command."
            )
