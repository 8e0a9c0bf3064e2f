"""All that a copy will do, worked out from the indexes alone."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from featshard.store.layout.versions import Version
from featshard.store.snapshot import Snapshot
from featshard.store.upkeep.copy.clashes import check_layouts, current_versions, without_rivals
from featshard.store.upkeep.copy.moves import following_moves
from featshard.store.upkeep.copy.old_ids import check_old_ids
from featshard.store.upkeep.copy.own_files import file_test
from featshard.store.upkeep.copy.shards import Load, lacking_records
from featshard.store.upkeep.copy.shares import Share, chosen_versions


@dataclass(frozen=True)
class Plan:
    own: Share  # the target's
    shares: list[Share]
    current: dict[str, Version]  # by group
    loads: list[Load]

    @classmethod
    def of(cls, shares: Sequence[Share], target: Snapshot, *, replace: bool) -> "Plan":
        """Raises ConflictError for a clash."""
        own = Share(target, np.arange(len(target.catalog)), chosen_versions(target, None, None))
        check_layouts([own, *shares])
        current = current_versions([own, *shares])
        is_backup = len(shares) == 1 and not len(target.catalog)
        shares = [dataclasses.replace(x, was_here=file_test(x.snapshot.catalog, is_backup=is_backup)) for x in shares]
        own, *shares = following_moves([own, *shares])
        _, *shares = without_rivals([own, *shares], replace)
        if not replace:
            check_old_ids([own, *shares])
        return cls(own, shares, current, lacking_records([own, *shares], replace))

    @property
    def bytes(self) -> int:
        return sum(int(load.locations["size"].sum()) for load in self.loads)
