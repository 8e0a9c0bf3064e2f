"""Refuses a merge in which an old id would find another picture than it did in one of the stores."""

from collections.abc import Sequence
from itertools import combinations

from featshard.store.layout.catalog import ImageEntry
from featshard.store.upkeep.copy.clashes import Clash
from featshard.store.upkeep.copy.shares import Share
from featshard.store.wording import counted, quoted


def check_old_ids(shares: Sequence[Share]) -> None:
    if len(shares := [share for share in shares if len(share.positions)]) < 2:
        return
    old_ids = dict.fromkeys(each for share in shares for ids in share.old_ids.values() for each in ids)
    clashes = []
    for old_id in old_ids:
        found = [(share, image) for share in shares if (image := share.found_by(old_id))]
        pairs = (pair for pair in combinations(found, 2) if _are_rivals(old_id, pair[0][1], pair[1][1], shares))
        if rivals := next(pairs, None):
            clashes.append((old_id, *rivals))
    if clashes:
        old_id, (first, ours), (second, theirs) = clashes[0]
        raise Clash(
            f"{first.snapshot.location} and {second.snapshot.location} find different pictures by "
            f"{counted(len(clashes), 'id')} that a moved file once had. {quoted(old_id)} finds {quoted(ours.id)} in "
            f"the first, and {quoted(theirs.id)} in the second.\nKeep both by copying the second store on its own with "
            "--name NEW, which puts NEW/ before its ids. With --replace, such an id finds only the image that has it "
            "now, or else the first store's.",
            second.snapshot,
            "--name",
        )


def _are_rivals(old_id: str, first: ImageEntry, second: ImageEntry, shares: Sequence[Share]) -> bool:
    """Not if one store has had both under this id: there, another file took the name."""
    if first.id == second.id or first.content == second.content:
        return False
    return not any(share.has_called(first, old_id) and share.has_called(second, old_id) for share in shares)
