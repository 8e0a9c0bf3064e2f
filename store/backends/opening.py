"""From a path or a URL to the store there."""

import os
import re
from pathlib import Path

from featshard.store.snapshot import BaseSnapshot, Snapshot

Location = str | os.PathLike[str]


def is_url(location: object) -> bool:
    return isinstance(location, str) and re.match("https?://", location, re.IGNORECASE) is not None


def open_snapshot(
    location: Location, token: str | None = None, cache: Location | None = None, cache_gigabytes: float | None = None
) -> BaseSnapshot:
    """A folder needs neither the token nor the cache."""
    if not is_url(location):
        return Snapshot(Path(location).expanduser().absolute())
    # Imported here to keep local commands quick to start.
    from featshard.store.backends.cache import DEFAULT_GIGABYTES, Cache
    from featshard.store.backends.client import Client
    from featshard.store.backends.service import RemoteSnapshot

    client, size = Client(str(location), token), DEFAULT_GIGABYTES if cache_gigabytes is None else cache_gigabytes
    return RemoteSnapshot(client, None if cache is None else Cache(Path(cache).expanduser().absolute(), size))
