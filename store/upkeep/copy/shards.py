"""Chooses the records that a copy lacks, and brings them over. The first share is the target's own."""

import secrets
from collections.abc import Callable, Generator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from featshard.store.backends.storage import tried_again
from featshard.store.files import sync
from featshard.store.layout import records
from featshard.store.layout.manifest import Shard, shard_file
from featshard.store.layout.shards import SealedShard
from featshard.store.layout.versions import Version
from featshard.store.rewriting import rewritten_shard
from featshard.store.snapshot import Snapshot
from featshard.store.threads import map_ahead
from featshard.store.upkeep.copy.clashes import clash_of_version
from featshard.store.upkeep.copy.shares import Share
from featshard.store.wording import counted

SHARD_BYTES = 256 << 20
SHARD_RECORDS = 100_000
THREADS = 4  # so that some read while others wait for the disk
_NOT_COMPUTED = ("given", "imported")  # devices: such records can differ although their recipes are equal


class Load(NamedTuple):
    """Records of one version of one source."""

    snapshot: Snapshot
    version_id: str  # in the source
    version: Version  # in the copy
    locations: NDArray[Any]


def lacking_records(shares: Sequence[Share], may_replace: bool) -> list[Load]:
    """Each key once: from the first store that has it in float32, or else from the first that has it."""
    loads = []
    for wanted in dict.fromkeys(version.id for share in shares[1:] for version in share.versions.values()):
        offers = [
            Load(share.snapshot, id_, version, share.records(id_) if index else _all_records(share.snapshot, id_))
            for index, share in enumerate(shares)
            for id_, version in share.versions.items()
            if version.id == wanted
        ]
        chosen = _chosen(offers, may_replace)
        loads += [each for each in chosen if each.snapshot is not shares[0].snapshot and len(each.locations)]
    return loads


def _all_records(snapshot: Snapshot, version_id: str) -> NDArray[Any]:
    """With those of an interrupted copy, which no image has yet."""
    locations = snapshot.locations(version_id)
    return locations.entries.compress(locations.find(locations.entries["key"]) == np.arange(len(locations.entries)))


def _chosen(offers: Sequence[Load], may_replace: bool) -> list[Load]:
    if len(offers) == 1:
        return list(offers)
    joined = np.concatenate([each.locations for each in offers])
    owners = np.repeat(np.arange(len(offers)), [len(each.locations) for each in offers])
    is_rounded = np.concatenate([_in_shards(each, lambda shard: shard.precision != "float32") for each in offers])
    is_given = np.concatenate([_in_shards(each, lambda shard: shard.device in _NOT_COMPUTED) for each in offers])
    halves = joined["key"].copy().view("<u8").reshape(-1, 2)
    order = np.lexsort((is_rounded, halves[:, 1], halves[:, 0]))
    is_first = np.ones(len(order), bool)
    is_first[1:] = joined["key"][order[1:]] != joined["key"][order[:-1]]
    firsts, key_numbers = order[is_first], is_first.cumsum() - 1
    winners, repeats = firsts.copy(), np.flatnonzero(~is_first & is_given[order])
    if len(repeats):
        checksums = partial(_checksums, offers, owners, joined)
        # Only the last offer of a key counts with --replace; otherwise every one must agree with the first.
        repeats = repeats[np.append(is_first[1:], True)[repeats]] if may_replace else repeats
        differing = repeats[checksums(order[repeats]) != checksums(firsts[key_numbers[repeats]])]
        if len(differing) and not may_replace:
            here, there = (offers[owners[at]] for at in (firsts[key_numbers[differing[0]]], order[differing[0]]))
            raise clash_of_version(
                f"{here.snapshot.location} and {there.snapshot.location} have different values in "
                f"{here.version.group} for {counted(len(differing), 'image')}. Take the second store's with "
                "--replace, if they are right.",
                there.snapshot,
                there.version_id,
            )
        winners[key_numbers[differing]] = order[differing]
    return [each._replace(locations=joined[winners[owners[winners] == at]]) for at, each in enumerate(offers)]


def _in_shards(load: Load, test: Callable[[Shard], bool]) -> NDArray[np.bool_]:
    shards = load.snapshot.manifest.series[load.version_id].shards
    return np.isin(load.locations["shard"], [number for number, shard in shards.items() if test(shard)])


def _checksums(offers: Sequence[Load], owners: NDArray[Any], joined: NDArray[Any], at: NDArray[Any]) -> NDArray[Any]:
    checksums = np.empty(len(at), "<u8")
    for owner, offer in enumerate(offers):
        places = np.flatnonzero(owners[at] == owner)
        for some in np.split(places, range(SHARD_RECORDS, len(places), SHARD_RECORDS)):
            rows, sizes = joined[at[some]], np.full(len(some), records.CHECKSUM_SIZE)
            data = offer.snapshot.read_bytes(offer.version_id, rows["shard"], rows["offset"], sizes)
            checksums[some] = np.frombuffer(data, "<u8")
    return checksums


def copied_shards(load: Load, scratch: Path) -> Generator[SealedShard, None, None]:
    """A shard that is wanted whole comes as a file. From the others only the wanted records are read."""
    shards = load.snapshot.manifest.series[load.version_id].shards
    locations = load.locations[np.lexsort((load.locations["offset"], load.locations["shard"]))]
    numbers, starts = np.unique(locations["shard"], return_index=True)
    loose: dict[tuple[str, str], list[NDArray[Any]]] = {}
    whole = {}
    for number, wanted in zip(numbers.tolist(), np.split(locations, starts[1:]), strict=True):
        shard = shards[number]
        if len(wanted) == shard.records and not shard.holds_removed and load.version.id == load.version_id:
            whole[number] = wanted
        else:
            loose.setdefault((shard.device, shard.precision), []).append(wanted)

    def fetch(number: int) -> SealedShard:
        path = tried_again(partial(_fetched, load.snapshot, shard_file(load.version_id, number), scratch))
        return SealedShard(path, load.version_id, shards[number], whole[number])

    yield from map_ahead(fetch, whole, threads=THREADS, ahead=THREADS)
    for pieces in loose.values():
        joined = np.concatenate(pieces)
        weights = np.maximum(joined["size"], SHARD_BYTES // SHARD_RECORDS).cumsum(dtype=np.int64)
        for wanted in np.split(joined, np.flatnonzero(np.diff(weights // SHARD_BYTES)) + 1):
            kept = {int(wanted["shard"][0]): wanted}
            yield from rewritten_shard(load.snapshot, load.version_id, kept, scratch, load.version)


def _fetched(snapshot: Snapshot, name: str, scratch: Path) -> Path:
    with (path := scratch / f"{secrets.token_hex(8)}.lmdb").open("wb") as file:
        file.writelines(snapshot.stream(name))
    sync(path)
    return path
