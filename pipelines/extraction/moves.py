"""Keeps a file that was moved or renamed one image."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import cycle
from pathlib import Path

import numpy as np

from featshard.pipelines.extraction.collector import collector_paused
from featshard.pipelines.extraction.identity import Input
from featshard.pipelines.extraction.planning import hashed_in_chunks
from featshard.pipelines.reporting import Reporter
from featshard.store.layout.catalog import Catalog, ImageEntry
from featshard.store.layout.locations import key_prefixes
from featshard.store.names import as_path, path_ends
from featshard.store.writer import StoreWriter

Moves = dict[str, str]  # old id -> new id


def follow_displaced(inputs: list[Input], writer: StoreWriter, reporter: Reporter) -> Moves:
    """For images whose name another picture has taken, as in a swap or a renumbering. They must move before that one
    is stored as their edit. `inputs` is brought up to date, and keeps the contents that were read."""
    changed = [at for at, each in enumerate(inputs) if not each.is_unchanged]
    touched = [at for at in changed if (stored := inputs[at].stored) and stored.source == inputs[at].file.source]
    _read(inputs, touched, reporter)
    displaced: dict[bytes, list[ImageEntry]] = defaultdict(list)
    for each in (inputs[at] for at in reversed(touched)):
        if each.stored and each.content and each.content != each.stored.content:
            displaced[each.stored.content].append(each.stored)
    if not displaced:
        return {}
    _read(inputs, sorted(set(changed).difference(touched)), reporter)
    moves: Moves = {}
    arrived: dict[str, ImageEntry] = {}
    for each in (inputs[at] for at in changed):
        is_news = each.id not in arrived and not (each.stored and each.stored.content == each.content)
        if is_news and (earlier := displaced.get(each.content or b"")):
            moves[(old := earlier.pop()).id] = each.id
            arrived[each.id] = old._replace(id=each.id, source=each.file.source, stamp=each.file.stamp)
    writer.publish(images=list(arrived.values()), moves=moves)
    inputs[:] = [x._replace(stored=arrived.get(x.id)) if x.id in arrived or x.id in moves else x for x in inputs]
    return moves


@collector_paused()
def join_vanished(writer: StoreWriter, found: Collection[str], failed: Collection[str], new: Collection[str]) -> Moves:
    """For images whose file is gone, and whose content is in a file that this job `found`. It goes by the store as it
    stands, so it also finishes what an interrupted job or an earlier release left."""
    catalog = writer.catalog()
    moves: Moves = {}
    with_boxes: dict[str, ImageEntry] = {}
    for positions in _with_equal_content(catalog):
        ids = {catalog.id(position): position for position in positions}
        if not (here := [each for each in ids if each in found and each not in failed]):
            continue
        homes = [each for each in here if each in new] or here
        by_end, in_turn = {end: x for x in reversed(homes) for end in path_ends(as_path(x))}, cycle(homes)
        for old in (catalog.entry(position) for each, position in ids.items() if each not in found):
            alike = (by_end[end] for end in path_ends(as_path(old.id)) if end in by_end)
            home = catalog.entry(ids[next(alike, None) or next(in_turn)])
            if _has_left(old, home):
                moves[old.id] = home.id
                if old.boxes_digest and not home.boxes_digest:
                    with_boxes[home.id] = home._replace(boxes_digest=old.boxes_digest)
    writer.publish(images=list(with_boxes.values()), moves=moves)
    return moves


def is_gone(path: Path) -> bool:
    """Not if it only cannot be looked at."""
    try:
        path.lstat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def _has_left(old: ImageEntry, new: ImageEntry) -> bool:
    """A Mac still finds a file by its old name, if only letter case or the encoding of accents changed."""
    was, now = old.source.path_of(old.id), new.source.path_of(new.id)
    if was is None or is_gone(was):
        return was is not None
    is_respelled = was != now and as_path(str(was)).casefold() == as_path(str(now)).casefold()
    return is_respelled and os.path.exists(was) and os.path.exists(str(now)) and os.path.samefile(was, str(now))


def _with_equal_content(catalog: Catalog) -> Iterator[list[int]]:
    in_order = np.sort(prefixes := key_prefixes(catalog.rows["content"]))
    shared = np.flatnonzero(np.isin(prefixes, in_order[1:][in_order[1:] == in_order[:-1]]))
    groups = defaultdict(list)
    for position, content in zip(shared.tolist(), catalog.rows["content"][shared].tolist(), strict=True):
        groups[content].append(position)
    return iter(groups.values())


def _read(inputs: list[Input], places: Sequence[int], reporter: Reporter) -> None:
    contents = (content for chunk in hashed_in_chunks([inputs[at] for at in places]) for _, content in chunk)
    for done, (at, content) in enumerate(zip(places, contents, strict=True), 1):
        inputs[at] = inputs[at]._replace(content=content if isinstance(content, bytes) else None)
        reporter.progress("Looking for moved files", done, len(places))
