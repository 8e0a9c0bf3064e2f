"""From a path or a URL to the storage there."""

import os
import pkgutil
import re
from pathlib import Path

from featshard.store.backends.folder import Folder
from featshard.store.backends.storage import Storage
from featshard.store.errors import FeatshardError

# A class for each scheme, called with the URL, a token and a cache. It is imported only when it is needed.
BACKENDS = {
    "http": "featshard.store.backends.service:Service",
    "https": "featshard.store.backends.service:Service",
}
Location = str | os.PathLike[str]
_URL = re.compile(r"([a-z][a-z\d+.-]+)://?(.*)", re.IGNORECASE | re.DOTALL)  # a Path keeps one of the two slashes


def is_url(location: object) -> bool:
    return isinstance(location, str | os.PathLike) and _URL.match(os.fspath(location)) is not None


def local_path(location: Location) -> Path:
    """Errors name only the scheme, since the rest of a URL can hold a secret."""
    if url := _URL.match(os.fspath(location)):
        hint = ", and a served store is read-only" if url[1].lower() in ("http", "https") else ""
        raise FeatshardError(f"A path on this machine is needed in place of the {url[1]}:// address{hint}.")
    return Path(location).expanduser()


def open_storage(
    location: Location | Storage,
    token: str | None = None,
    cache: Location | None = None,
    cache_gigabytes: float | None = None,
) -> Storage:
    """A folder needs neither the token nor the cache."""
    if isinstance(location, Storage):
        return location
    if not (url := _URL.match(os.fspath(location))):
        return Folder(local_path(location).absolute())
    if (scheme := url[1].lower()) not in BACKENDS:
        known = " or ".join(f"{each}://" for each in BACKENDS)
        raise FeatshardError(f"A store cannot be at {scheme}://. Give a folder, or a URL that begins with {known}.")
    from featshard.store.backends.cache import Cache  # here, to keep local commands quick to start

    kept = None if cache is None else Cache(local_path(cache).absolute(), cache_gigabytes)
    storage: Storage = pkgutil.resolve_name(BACKENDS[scheme])(f"{scheme}://{url[2]}", token, kept)
    return storage
