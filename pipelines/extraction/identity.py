"""Gives each file its id in a store, and refuses ids that would replace another image."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

from featshard.extract.images import ImageError, is_image_file, read_image_file
from featshard.pipelines.extraction.collector import collector_paused
from featshard.pipelines.extraction.given_boxes import Boxes
from featshard.pipelines.extraction.scanning import FoundFile, id_under, printable
from featshard.store.errors import ConflictError
from featshard.store.layout.catalog import Catalog, ImageEntry, content_digest
from featshard.store.layout.manifest import Source
from featshard.store.snapshot import Snapshot
from featshard.store.stamps import NEVER_SEEN


class Input(NamedTuple):
    id: str
    file: FoundFile
    stored: ImageEntry | None  # what the store has under this id
    boxes: Boxes | None = None
    content: bytes | None = None  # if the file has been read already

    @property
    def is_unchanged(self) -> bool:
        return not self.file.error and self.stored is not None and self.stored.stamp == self.file.stamp

    @property
    def may_be_a_stranger(self) -> bool:
        """Whether what is stored under its id came from another folder, or from this path on another machine."""
        return self.stored is not None and (self.stored.source != self.file.source or self.stored.stamp == NEVER_SEEN)


@collector_paused()
def identify(files: Iterable[FoundFile], snapshot: Snapshot, *, replace: bool) -> list[Input]:
    """The images among `files`. Two files share an id only if their content is the same."""
    inputs: list[Input] = []
    first_with_id: dict[str, Input] = {}
    clashes: list[tuple[str, str, str]] = []
    for each in _with_ids(files, snapshot):
        if not (each.is_unchanged or each.file.named or is_image_file(each.file.path)):
            continue
        inputs.append(each)
        rival, stored = first_with_id.setdefault(each.id, each), each.stored
        if rival is not each and _differ(content_or_none(each.file.path), content_or_none(rival.file.path)):
            raise ConflictError(
                f"{printable(rival.file.path)} and {printable(each.file.path)} are different images that would "
                f"both get the id {each.id}. Extract their common parent folder, or each with its own --name."
            )
        is_suspect = each.may_be_a_stranger and not (replace or each.is_unchanged)
        if stored and is_suspect and _differ(content_or_none(each.file.path), stored.content):
            clashes.append((each.id, stored.source.folder, each.file.source.folder))
    if clashes:
        image_id, theirs, ours = clashes[0]
        theirs = "a store that was copied into it" if theirs == ours else theirs
        more = f" The same goes for {len(clashes) - 1:,} more." if len(clashes) > 1 else ""
        raise ConflictError(
            f"The store's {image_id} came from {theirs}, and {ours} has another image under that id.{more}\n"
            "Keep both with --name NEW, which begins the new ids with NEW, or give up the stored ones with --replace."
        )
    return inputs


def _with_ids(files: Iterable[FoundFile], snapshot: Snapshot) -> Iterator[Input]:
    """A file that the store knows keeps its id, through whichever folder it is reached."""
    catalog = snapshot.catalog
    sources_at = defaultdict(list)
    for source in snapshot.manifest.sources:
        sources_at[source.folder].append(source)

    @cache
    def sources_above(folder: str) -> list[Source]:
        parent = os.path.dirname(folder)
        return sources_at.get(folder, []) + (sources_above(parent) if parent != folder else [])

    for file in files:
        folder, name = os.path.split(printable(file.path))
        folders = (folder, *map(printable, file.other_folders))
        ways = ((source, f"{at}/{name}") for at in folders for source in sources_above(at))
        entries = ((source, _entry(catalog, id_under(source, path))) for source, path in ways)
        known = [entry for source, entry in entries if entry and entry.source == source]
        if stored := _stored_as(file, known, sources_at):
            yield Input(stored.id, file._replace(source=stored.source), stored)
        else:
            file = _in_known_folder(file, sources_above(folder), sources_at)
            yield Input(file.id, file, _entry(catalog, file.id))


def _in_known_folder(file: FoundFile, above: list[Source], sources_at: dict[str, list[Source]]) -> FoundFile:
    """A file that is given on its own gets the id that extracting the nearest stored folder around it would give."""
    for source in above if file.named and not file.error else ():
        is_plain = not may_be_a_card(source, sources_at[source.folder], file.has_chosen_name)
        if not source.imported and (is_plain or (file.has_chosen_name and source.name == file.source.name)):
            return file._replace(source=source)
    return file


def _stored_as(file: FoundFile, known: list[ImageEntry], sources_at: dict[str, list[Source]]) -> ImageEntry | None:
    """Which of the images that were stored from this path the file is, or is an edit of. A folder such as a camera's
    may be refilled and extracted under another --name, and its new files are no edits of the earlier ones."""
    known.sort(key=lambda each: each.source.name != file.source.name)
    if unchanged := next((each for each in known if each.stamp == file.stamp), None):
        return unchanged
    editable = [
        each
        for each in known
        if each.source.name == file.source.name
        or not may_be_a_card(each.source, sources_at[each.source.folder], file.has_chosen_name)
    ]
    content = content_or_none(file.path) if len(editable) < len(known) else None
    return next((each for each in known if each.content == content), editable[0] if editable else None)


def may_be_a_card(source: Source, at_its_folder: list[Source], has_chosen_name: bool) -> bool:
    """Whether --name was ever given for its folder, or is given now."""
    return has_chosen_name or source.name != os.path.basename(source.folder) or len(at_its_folder) > 1


def _entry(catalog: Catalog, image_id: str) -> ImageEntry | None:
    position = catalog.position(image_id)
    return None if position is None else catalog.entry(position)


def content_or_none(path: str) -> bytes | None:
    try:
        return content_digest(read_image_file(path))
    except ImageError:
        return None  # it replaces nothing, and is reported with the other failures


def _differ(first: bytes | None, second: bytes | None) -> bool:
    return first is not None and second is not None and first != second
