"""Which images of which sources a list names."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from featshard.store.errors import AmbiguousNameError, NotFoundError
from featshard.store.names import Fit, closest, escaped
from featshard.store.selection import Selection
from featshard.store.snapshot import Failure, Snapshot
from featshard.store.wording import examples, quoted


def named_positions(
    snapshots: Sequence[Snapshot], names: Sequence[str], listed_in: str
) -> tuple[list[NDArray[np.intp]], list[Failure]]:
    """For each source, in its own order; and a failure for each name that none has."""
    meant = [names] if len(snapshots) == 1 else _by_source(snapshots, names, listed_in)
    selections = [Selection(snapshot, each) for snapshot, each in zip(snapshots, meant, strict=True)]
    if not any(each.positions for each in selections):
        raise NotFoundError(f"{listed_in} names no image of these stores. It has {examples(names)}.")
    found = set().union(*(set(each).difference(x.unknown) for each, x in zip(meant, selections, strict=True)))
    failures = [Failure(name, listed_in, f"no store has {name}") for name in names if name not in found]
    for snapshot, selection in zip(snapshots, selections, strict=True):
        lacking = (each for each in selection.failed if snapshot.catalog.position(each) is None)
        failures += (Failure(each, listed_in, f"{each} failed when {snapshot.location} was made") for each in lacking)
    return [np.array(sorted(each.positions), np.intp) for each in selections], failures


def _by_source(snapshots: Sequence[Snapshot], names: Sequence[str], listed_in: str) -> list[list[str]]:
    """An image's name means what it would in one store that had all of their images."""
    meant: list[list[str]] = [[] for _ in snapshots]
    for name in names:
        found = {}
        for at, snapshot in enumerate(snapshots):
            with suppress(NotFoundError):  # one that is ambiguous there is refused by its selection
                found[at] = snapshot.catalog.entry(snapshot.catalog.resolve(escaped(name)))
        contents = {each.id: each.content for each in found.values()}
        best = [name] if name in contents else closest(name, contents, Fit.NONE)
        if len({contents[each] for each in best}) > 1:
            raise AmbiguousNameError(f"{listed_in}: {quoted(name)} fits {examples(best)}. Give the full id.")
        for at, of_source in enumerate(meant):
            if at not in found or found[at].id in best or found[at].content == contents[best[0]]:
                of_source.append(name)
    return meant
