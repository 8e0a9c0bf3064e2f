"""What one source gives to a copy: which images and versions, and under which names."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from featshard.store.errors import FeatshardError, NotFoundError
from featshard.store.layout.catalog import ImageEntry, id_hashes
from featshard.store.layout.manifest import Manifest, Source
from featshard.store.layout.versions import Version, group_name, recipe_settings
from featshard.store.snapshot import Snapshot
from featshard.store.stamps import NEVER_SEEN


@dataclass(frozen=True)
class Share:
    snapshot: Snapshot
    positions: NDArray[np.intp]
    versions: dict[str, Version]  # by the id in the source, as the copy will have them; the current ones come first
    prefix: str = ""  # of its ids in the copy
    is_whole: bool = True  # and not a subset of the images
    moved: dict[int, ImageEntry] = field(default_factory=dict)  # by index: those that another store has seen move
    was_here: Callable[[ImageEntry], bool] | None = None  # whether a file is this machine's; None if all are

    @cached_property
    def current(self) -> dict[str, Version]:
        """By the group in the copy."""
        return {x.group: x for id_, x in self.versions.items() if id_ in self.snapshot.manifest.current.values()}

    @cached_property
    def rows(self) -> NDArray[Any]:
        """Those of the catalog, with the hashes of the new ids, and with given boxes only if a version needs them."""
        rows = self.snapshot.catalog.rows.take(self.positions)
        if self.prefix:
            rows["id_hash"] = id_hashes(self.prefix + self.snapshot.catalog.id(at) for at in self.positions.tolist())
        rows["id_hash"][list(self.moved)] = id_hashes(entry.id for entry in self.moved.values())
        if not any(version.keyed_by_boxes for version in self.versions.values()):
            rows["boxes_digest"] = 0
        return rows

    @cached_property
    def sources(self) -> dict[Source, Source]:
        """Each source as the copy will have it."""
        return {x: replace(x, name=(self.prefix + x.name).rstrip("/")) for x in self.snapshot.manifest.sources}

    @cached_property
    def old_ids(self) -> dict[int, list[str]]:
        """By index."""
        found = defaultdict(list)
        for old_id, position in self.snapshot.catalog.old_ids():
            found[int(self._indexes[position])].append(self.prefix + old_id)
        return {index: old_ids for index, old_ids in found.items() if index >= 0}

    def brings(self, old_id: str, index: int) -> bool:
        """Not if it finds another image in the source, and would find this one in the copy. There it goes to the
        image that has it now, or else to the last to be entered."""
        catalog, name = self.snapshot.catalog, old_id.removeprefix(self.prefix)
        holder = self._indexes[catalog.resolve(name)]
        return bool(holder >= index or (holder >= 0 and catalog.position(name) is not None))

    @cached_property
    def _indexes(self) -> NDArray[np.intp]:
        """By position in the source; -1 for an image that is left out."""
        indexes = np.full(len(self.snapshot.catalog), -1)
        indexes[self.positions] = np.arange(len(self.positions))
        return indexes

    def only(self, kept: NDArray[np.bool_]) -> "Share":
        if kept.all():
            return self
        indexes = kept.cumsum() - 1
        moved = {int(indexes[index]): entry for index, entry in self.moved.items() if kept[index]}
        return dataclasses.replace(self, positions=self.positions[kept], moved=moved)

    def content_of(self, image_id: str) -> bytes | None:
        """What the source has under one of the copy's ids."""
        catalog = self.snapshot.catalog
        position = catalog.position(image_id[len(self.prefix) :]) if image_id.startswith(self.prefix) else None
        return None if position is None else catalog.entry(position).content

    def found_by(self, image_id: str) -> ImageEntry | None:
        """The image that one of the copy's ids finds in the source, as a present or an old id, if it is copied."""
        if not self._positions_called(image_id):
            return None
        index = int(self._indexes[self.snapshot.catalog.resolve(image_id.removeprefix(self.prefix))])
        return None if index < 0 else self.entry(index)

    def has_called(self, image: ImageEntry, image_id: str) -> bool:
        """Whether the source has this image, perhaps edited or renamed, and has or had it under this id."""
        entries = map(self.snapshot.catalog.entry, self._positions_called(image_id))
        return any(each.content == image.content or self.prefix + each.id == image.id for each in entries)

    def _positions_called(self, image_id: str) -> list[int]:
        catalog = self.snapshot.catalog
        slots = catalog.slots_with(image_id.removeprefix(self.prefix)) if image_id.startswith(self.prefix) else []
        return [catalog.slots.positions[slot] for slot in slots]

    def entry(self, index: int) -> ImageEntry:
        if index in self.moved:
            return self.moved[index]
        entry = self.snapshot.catalog.entry(int(self.positions[index]))
        if self.was_here and not (entry.source.imported or self.was_here(entry)):
            entry = entry._replace(stamp=NEVER_SEEN)
        boxes_digest = int(self.rows["boxes_digest"][index])
        return entry._replace(id=self.prefix + entry.id, source=self.sources[entry.source], boxes_digest=boxes_digest)

    def records(self, version_id: str) -> NDArray[Any]:
        """The locations of its images' records, each once."""
        places, entries = self.snapshot.places(version_id, self.positions), self.snapshot.locations(version_id).entries
        return entries.compress(np.bincount(places[places >= 0], minlength=len(entries)) > 0)


def check_groups(manifests: Sequence[Manifest], features: Collection[str]) -> None:
    groups = dict.fromkeys(group for manifest in manifests for group in manifest.current)
    if unknown := [name for name in features if not any(is_named(group, [name]) for group in groups)]:
        raise NotFoundError(f"There is no group {unknown[0]!r} to copy. Choose from: {', '.join(groups) or 'none'}.")


def chosen_versions(
    snapshot: Snapshot, features: Collection[str] | None, feature_set: str | None
) -> dict[str, Version]:
    """Every version of these groups or sets, and of the groups that their current versions are made from."""
    manifest = snapshot.manifest
    versions = {id_: manifest.series[id_].version for id_ in (*manifest.current.values(), *manifest.series)}
    groups = {group for group in manifest.current if features is None or is_named(group, features)}
    for group in list(groups):
        settings = recipe_settings(versions[manifest.current[group]].recipe)
        groups.update(versions[value].group for _, value in settings if isinstance(value, str) and value in versions)
    chosen = {id_: version for id_, version in versions.items() if version.group in groups}
    if feature_set is None or not chosen:
        return chosen
    renamed = _set_to_rename(snapshot.location, {version.feature_set for version in chosen.values()}, feature_set)
    return {id_: in_set(x, feature_set) if x.feature_set == renamed else x for id_, x in chosen.items()}


def _set_to_rename(location: str, sets: set[str | None], new_name: str) -> str | None:
    """The only one, or else the first."""
    if len(sets) == 1:
        return next(iter(sets))
    if None not in sets:
        raise FeatshardError(
            f"--set renames one set, and {location} gives {', '.join(sorted(map(str, sets)))}. "
            "Choose one with --features."
        )
    if new_name in sets:
        raise FeatshardError(
            f"{location} has a set {new_name} already. Give --set another name, or leave that set out with --features."
        )
    return None


def in_set(version: Version, feature_set: str | None) -> Version:
    """A version that is made from others names their ids, which begin with their groups."""
    recipe = version.recipe
    if inputs := recipe.get("inputs"):
        recipe = recipe | {"inputs": {x: group_name(feature_set, id_.rpartition(".")[2]) for x, id_ in inputs.items()}}
    return replace(version, group=group_name(feature_set, version.kind), recipe=recipe)


def is_named(group: str, features: Collection[str]) -> bool:
    return group in features or group.partition(".")[0] in features
