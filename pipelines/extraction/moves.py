"""Keeps a file that was moved or renamed one image."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from itertools import cycle
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from featshard.pipelines.extraction.absence import Folders, LostFolder, is_gone
from featshard.pipelines.extraction.collector import collector_paused
from featshard.pipelines.extraction.identity import Input
from featshard.pipelines.extraction.planning import hashed_in_chunks
from featshard.pipelines.reporting import Reporter
from featshard.store.layout.catalog import Catalog, ImageEntry, id_hashes
from featshard.store.layout.locations import KEY, among, key_prefixes
from featshard.store.names import as_path, path_ends
from featshard.store.stamps import NEVER_SEEN
from featshard.store.writer import StoreWriter

Moves = dict[str, str]  # old id -> new id


def follow_displaced(inputs: list[Input], writer: StoreWriter, reporter: Reporter) -> Moves:
    """For images whose name another picture has taken, as in a swap or a renumbering. They must move before that one
    is stored as their edit. `inputs` is brought up to date, and keeps the contents that were read."""
    changed = [at for at, each in enumerate(inputs) if not each.is_unchanged]
    touched = [at for at in changed if inputs[at].stored]
    _read(inputs, touched, reporter)
    displaced: dict[bytes, list[ImageEntry]] = defaultdict(list)
    replacing = [x for x in (inputs[at] for at in touched) if x.stored and x.content not in (None, x.stored.content)]
    for each in reversed(replacing):
        if each.stored and not each.may_be_a_stranger:
            displaced[each.stored.content].append(each.stored)
    if not replacing:
        return {}
    _read(inputs, sorted(set(changed).difference(touched)), reporter)
    moves: Moves = {}
    arrived: dict[str, ImageEntry] = {}
    for each in (inputs[at] for at in changed):
        is_news = each.id not in arrived and not (each.stored and each.stored.content == each.content)
        if is_news and (earlier := displaced.get(each.content or b"")):
            moves[(old := earlier.pop()).id] = each.id
            arrived[each.id] = old._replace(id=each.id, source=each.file.source, stamp=each.file.stamp)
    writer.forget_old_ids(_overwritten([each for each in replacing if each.id not in moves], writer.catalog()))
    writer.publish(images=list(arrived.values()), moves=moves)
    inputs[:] = [x._replace(stored=arrived.get(x.id)) if x.id in arrived or x.id in moves else x for x in inputs]
    return moves


def _overwritten(replacing: Sequence[Input], catalog: Catalog) -> list[int]:
    """Where those images are whose new content is no edit: it is another image's, or comes from another folder."""
    is_known = among(np.array([each.content for each in replacing], KEY), catalog.rows["content"]).tolist()
    return [
        catalog.resolve(each.id)
        for each, known in zip(replacing, is_known, strict=True)
        if known or each.may_be_a_stranger
    ]


@collector_paused()
def join_vanished(writer: StoreWriter, found: Collection[str], failed: Collection[str], new: Collection[str]) -> Moves:
    """For images whose file is gone, and whose content is in a file that this job `found`; in `new` ones, it has
    only just appeared. It goes by the store as it stands, so it also finishes what an interrupted job or an earlier
    release left."""
    catalog, folders = writer.catalog(), Folders()
    has_a_copy = _has_a_copy_among(found, catalog)

    @cache
    def has_moved(lost: LostFolder) -> bool:
        """Or else it may be an unmounted disk, a few of whose photographs have long had copies here."""
        return bool(has_a_copy[catalog.positions_under(lost.prefix, lost.source)].mean() > 0.5)

    moves: Moves = {}
    with_boxes: dict[str, ImageEntry] = {}
    for positions in _by_content(np.flatnonzero(has_a_copy), catalog):
        ids = {catalog.id(position): position for position in positions}
        if not (here := [each for each in ids if each in found and each not in failed]):
            continue
        homes = [each for each in here if each in new] or here
        by_end, in_turn = {end: x for x in reversed(homes) for end in path_ends(as_path(x))}, cycle(homes)
        for old in (catalog.entry(position) for each, position in ids.items() if each not in found):
            alike = (by_end[end] for end in path_ends(as_path(old.id)) if end in by_end)
            home = catalog.entry(ids[next(alike, None) or next(in_turn)])
            if not ((was := old.source.path_of(old.id)) and _has_left(was, home.source.path_of(home.id))):
                continue
            if old.stamp == NEVER_SEEN and home.id not in new:  # another machine may still have it
                continue
            if home.id in new or not (lost := folders.lost_around(old, was)) or has_moved(lost):
                moves[old.id] = home.id
                if old.boxes_digest and not home.boxes_digest:
                    with_boxes[home.id] = home._replace(boxes_digest=old.boxes_digest)
    writer.publish(images=list(with_boxes.values()), moves=moves)
    return moves


def _has_left(was: Path, now: Path | None) -> bool:
    """A Mac still finds a file by its old name, if only letter case or the encoding of accents changed."""
    if is_gone(was):
        return True
    is_respelled = was != now and as_path(str(was)).casefold() == as_path(str(now)).casefold()
    return is_respelled and os.path.exists(was) and os.path.exists(str(now)) and os.path.samefile(was, str(now))


def _has_a_copy_among(ids: Collection[str], catalog: Catalog) -> NDArray[np.bool_]:
    """For each image, whether several have its content, and one of these does. Judged by eight bytes."""
    in_order = np.sort(prefixes := key_prefixes(catalog.rows["content"]))
    shared = np.isin(prefixes, in_order[1:][in_order[1:] == in_order[:-1]])
    if shared.any():
        theirs = prefixes[shared][np.isin(catalog.rows["id_hash"][shared], id_hashes(ids))]
        shared[shared] = np.isin(prefixes[shared], theirs)
    return shared


def _by_content(positions: NDArray[np.intp], catalog: Catalog) -> Iterator[list[int]]:
    groups = defaultdict(list)
    for position, content in zip(positions.tolist(), catalog.rows["content"][positions].tolist(), strict=True):
        groups[content].append(position)
    return iter(groups.values())


def _read(inputs: list[Input], places: Sequence[int], reporter: Reporter) -> None:
    contents = (content for chunk in hashed_in_chunks([inputs[at] for at in places]) for _, content in chunk)
    for done, (at, content) in enumerate(zip(places, contents, strict=True), 1):
        inputs[at] = inputs[at]._replace(content=content if isinstance(content, bytes) else None)
        reporter.progress("Looking for moved files", done, len(places))
