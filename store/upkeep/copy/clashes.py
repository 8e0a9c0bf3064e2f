"""Finds what keeps stores from joining. The first share is the target's own."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from featshard.store.errors import ConflictError
from featshard.store.layout.versions import GROUPS, Version, describe_differences
from featshard.store.snapshot import Snapshot
from featshard.store.upkeep.copy.shares import Share
from featshard.store.wording import counted, examples

_UNLINKED = (
    "\nAn imported image is known only by its features. If these are the same photographs, run `featshard link` on "
    "each store first."
)


class Clash(ConflictError):
    """One that goes away if `source`, or `only` this group or set of it, is copied on its own with `option`."""

    def __init__(self, message: str, source: Snapshot, option: str, only: str | None = None) -> None:
        super().__init__(message)
        self.source, self.option, self.only = source, option, only


def clash_of_version(problem: str, source: Snapshot, version_id: str) -> Clash:
    """--set alone renames the whole of the first set, and no other."""
    version = source.manifest.series[version_id].version
    alone = version.feature_set or (version.group if version.kind not in GROUPS else None)
    options = f"--features {alone} --set NAME" if alone else "--set NAME"
    ways_out = f"Leave the group out with --features. To keep both, copy {source.location} on its own with {options}."
    return Clash(f"{problem}\n{ways_out}", source, "--set", alone)


def current_versions(shares: Sequence[Share]) -> dict[str, Version]:
    """For each group, the one recipe that the copy will give all of its images by."""
    current: dict[str, tuple[Version, Share]] = {}
    for index, share in enumerate(shares):
        for group, version in share.current.items():
            first, owner = current.setdefault(group, (version, share))
            if first.id == version.id:
                continue
            if _supersedes(share, version, first, shares[:index]):
                current[group] = version, share
            elif not _supersedes(owner, first, version, [share]):
                raise _other_recipe(first, owner, version, share, shares)
    return {group: version for group, (version, _) in current.items()}


def _supersedes(share: Share, version: Version, earlier: Version, others: Sequence[Share]) -> bool:
    """As when concepts were trained after the last copy: it has moved on from `earlier`, for all that had that."""
    if not {earlier.id, version.id} <= share.versions.keys():
        return False
    covered = share.records(version.id)["key"]
    return all(
        np.isin(each.records(earlier.id)["key"], covered).all() for each in others if earlier.id in each.versions
    )


def check_layouts(shares: Sequence[Share]) -> None:
    """Records are copied as they are, so versions with one recipe must also read them alike."""
    seen: dict[str, tuple[Version, Share]] = {}
    for share in shares:
        for version_id, version in share.versions.items():
            first, owner = seen.setdefault(version.id, (version, share))
            if first.fields != version.fields:
                ours, theirs = (", ".join(field.name for field in each.fields) for each in (first, version))
                difference = f"store their fields differently: {ours} in the first, and {theirs} in the second"
            elif first.names != version.names:
                difference = "have other names for their labels"
            else:
                continue
            problem = f"The {first.group} of {owner.snapshot.location} and of {share.snapshot.location} {difference}."
            raise clash_of_version(problem, share.snapshot, version_id)


def _other_recipe(
    first: Version, owner: Share, second: Version, share: Share, shares: Sequence[Share]
) -> ConflictError:
    here, there = owner.snapshot.location, share.snapshot.location
    clash = f"The {first.group} of {here} and of {there} were made by different recipes."
    if first.kind == "concepts" and ("inputs" in first.recipe or "inputs" in second.recipe):
        groups = dict.fromkeys(
            each.snapshot.manifest.series[version_id].version.group
            for each in shares[1:]
            for version_id, version in each.versions.items()
            if version.group != first.group
        )
        of_set = f" --set {first.feature_set}" if first.feature_set else ""
        return ConflictError(
            f"{clash}\nCopy with --features {','.join(groups)}. Then give all images one detector's concepts with "
            f"`featshard borrow-concepts {shares[0].snapshot.location} --from "
            f"{here if 'inputs' in first.recipe else there}{of_set}`, or train a new one with `train-concepts`."
        )
    differences = describe_differences(first.recipe, second.recipe, "in the first", "in the second")
    version_id = next(id_ for id_, version in share.versions.items() if version is second)
    return clash_of_version(clash + differences, share.snapshot, version_id)


def without_rivals(shares: Sequence[Share], may_replace: bool) -> list[Share]:
    """Where one id stands for different pictures or given boxes, refuse; or else leave it to the last source."""
    owners = np.repeat(np.arange(len(shares)), [len(share.positions) for share in shares])
    starts = np.cumsum([0, *(len(share.positions) for share in shares)])
    hashes, beaten = _column(shares, "id_hash"), np.zeros(len(owners), bool)
    order = hashes.argsort(stable=True)
    for field, what in (("content", "pictures"), ("boxes_digest", "given boxes")):
        values = _column(shares, field)
        rivals = order if field == "content" else order[(values[order] != 0) & ~beaten[order]]
        last = rivals[hashes[rivals].searchsorted(hashes[rivals], "right") - 1]
        differs = values[rivals] != values[last]
        if differs.any() and not may_replace:
            clashing = np.unique(last[differs])
            shown = [*clashing[:3].tolist(), int(rivals[differs][0])]
            entries = [shares[int(owners[at])].entry(at - int(starts[owners[at]])) for at in shown]
            ids, is_imported = [each.id for each in entries[:-1]], any(each.source.imported for each in entries)
            here, there = (shares[int(owners[each[differs][0]])].snapshot for each in (rivals, last))
            raise Clash(
                f"{here.location} and {there.location} have different {what} under {counted(len(clashing), 'id')}, "
                f"such as {examples(ids)}.\nKeep both by copying the second store on its own with --name NEW, which "
                "puts NEW/ before its ids, or take the second store's with --replace."
                + (_UNLINKED if is_imported and field == "content" else ""),
                there,
                "--name",
            )
        beaten[rivals[differs]] = True
    return [share.only(~lost) for share, lost in zip(shares, np.split(beaten, starts[1:-1]), strict=True)]


def _column(shares: Sequence[Share], field: str) -> NDArray[Any]:
    return np.concatenate([share.rows[field] for share in shares])
