"""Where each record of a version lies: key -> shard, offset and size."""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from featshard.store.versions import Version

KEY = np.dtype("V16")
LOCATION = np.dtype([("key", KEY), ("shard", "<u4"), ("offset", "<u8"), ("size", "<u4"), ("rows", "<u4")])


class Locations:
    """The log's entries in listed shards. Of several entries for a key, the last one counts."""

    def __init__(self, log: bytearray, shards: Collection[int]) -> None:
        entries = np.frombuffer(log, LOCATION)
        listed = np.isin(entries["shard"], list(shards))
        self.entries: NDArray[Any] = entries if listed.all() else entries[listed]
        prefixes = key_prefixes(self.entries["key"])
        self._order = prefixes.argsort(kind="stable").astype(np.uint32)
        self._sorted_prefixes = prefixes[self._order]

    def find(self, keys: NDArray[Any]) -> NDArray[np.intp]:
        """The index in `entries` of each key, or -1."""
        found = np.full(len(keys), -1, np.intp)
        prefixes = key_prefixes(keys)
        places = self._sorted_prefixes.searchsorted(prefixes, side="right") - 1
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


def key_prefixes(keys: NDArray[Any]) -> NDArray[np.uint64]:
    return np.ascontiguousarray(keys).view("<u8")[::2].copy()
