"""Where each record of a version lies: key -> shard, offset and size."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from featshard.store.layout.versions import Version

KEY = np.dtype("V16")
LOCATION = np.dtype([("key", KEY), ("shard", "<u4"), ("offset", "<u8"), ("size", "<u4"), ("rows", "<u4")])


class Locations:
    """The log's entries in listed shards. Of several entries for a key, the last one counts."""

    def __init__(self, log: bytearray, shards: Collection[int]) -> None:
        entries = np.frombuffer(log, LOCATION)
        listed = np.isin(entries["shard"], list(shards))
        self.entries: NDArray[Any] = entries if listed.all() else entries.compress(listed)
        self._sorted_prefixes = np.sort(key_prefixes(self.entries["key"]))

    @cached_property
    def _order(self) -> NDArray[np.uint32]:
        has_ties = (self._sorted_prefixes[1:] == self._sorted_prefixes[:-1]).any()  # a stable sort is far slower
        return key_prefixes(self.entries["key"]).argsort(stable=bool(has_ties)).astype(np.uint32)

    def counting_in(self, shards: Sequence[int]) -> dict[int, NDArray[Any]]:
        """For each of these shards, its entries that no later one replaces."""
        places = np.flatnonzero(np.isin(self.entries["shard"], shards))
        counting = self.entries[places[self.find(self.entries["key"][places]) == places]]
        counting = counting[counting["shard"].argsort(stable=True)]
        column = np.ascontiguousarray(counting["shard"])
        starts, ends = (column.searchsorted(shards, side) for side in ("left", "right"))
        return {number: counting[start:end] for number, start, end in zip(shards, starts, ends, strict=True)}

    def count(self, keys: NDArray[Any]) -> int:
        """How many of these keys there are, judged by their first eight bytes. Far quicker than finding them."""
        prefixes = np.sort(key_prefixes(keys))
        if not len(self.entries):
            return 0
        return int(
            (self._sorted_prefixes.take(self._sorted_prefixes.searchsorted(prefixes), mode="clip") == prefixes).sum()
        )

    def find(self, keys: NDArray[Any]) -> NDArray[np.intp]:
        """The index in `entries` of each key, or -1."""
        found = np.full(len(keys), -1, np.intp)
        prefixes = key_prefixes(keys)
        places, in_order = np.empty_like(found), prefixes.argsort()  # searching in order stays in the cache
        places[in_order] = self._sorted_prefixes.searchsorted(prefixes[in_order], side="right") - 1
        searching = np.flatnonzero(places >= 0)
        # Goes round again only for different keys that begin with the same eight bytes.
        while len(searching := searching[self._sorted_prefixes[places[searching]] == prefixes[searching]]):
            candidates = self._order[places[searching]]
            equal = self.entries["key"][candidates] == keys[searching]
            found[searching[equal]] = candidates[equal]
            places[searching] -= 1
            searching = searching[~equal & (places[searching] >= 0)]
        return found


def record_keys(version: Version, contents: NDArray[Any], boxes_digests: NDArray[np.uint64]) -> NDArray[Any]:
    """An image's content is the key of its record, mixed with its given boxes where they matter."""
    if not version.keyed_by_boxes:
        return contents
    halves = contents.copy().view("<u8").reshape(-1, 2)
    halves[:, 0] ^= boxes_digests
    return halves.view(KEY).ravel()


def among(keys: NDArray[Any], wanted: NDArray[Any]) -> NDArray[np.bool_]:
    """`np.isin`, which is slow on whole keys, for those few whose first eight bytes are there."""
    found = np.isin(key_prefixes(keys), key_prefixes(wanted))
    found[found] = np.isin(keys[found], wanted)
    return found


def key_prefixes(keys: NDArray[Any]) -> NDArray[np.uint64]:
    return keys.view([("prefix", "<u8"), ("rest", "<u8")])["prefix"].copy()
