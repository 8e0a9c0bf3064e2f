"""A store behind `featshard serve`, which is read-only. Requests are tried again through passing faults."""

import json
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import groupby

import numpy as np
import urllib3
from xxhash import xxh3_64_intdigest

from featshard.store.backends import protocol
from featshard.store.backends.cache import Cache
from featshard.store.backends.protocol import TOKEN_VARIABLE
from featshard.store.backends.remote import Piece, RemoteStorage
from featshard.store.errors import DamagedStoreError, FeatshardError, ServiceError
from featshard.store.layout.manifest import INDEX

PAUSES = (0.05, 0.2, 0.5, 1, 2, 4, 8, 15, 30)  # seconds: enough for the service to restart
FIRST_CONTACT_PAUSES = PAUSES[:4]  # a mistyped address should not take a minute to say so
PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
TIMEOUT = urllib3.Timeout(connect=10, read=120)
REQUEST_BYTES = 16 << 20


class Service(RemoteStorage):
    """Holds no connection of its own, so it can be forked and pickled."""

    def __init__(self, url: str, token: str | None, cache: Cache | None) -> None:
        super().__init__(url, token, cache)
        parts = urllib3.util.Url()
        with suppress(urllib3.exceptions.LocationParseError):
            parts = urllib3.util.parse_url(url)
        if not parts.host or parts.auth or parts.query or parts.fragment:
            raise FeatshardError(f"A store's URL is like https://host:port, and its token goes in {TOKEN_VARIABLE}.")
        self._token = (token or os.environ.get(TOKEN_VARIABLE, "")).strip()
        self._pauses: tuple[float, ...] = FIRST_CONTACT_PAUSES

    def copies(self, name: str) -> tuple[str, ...]:
        return (name,)  # the service sends whichever is intact

    def read(self, name: str) -> bytes:
        return self._ask(protocol.MANIFEST_ROUTE)

    def stamp(self) -> object:
        """Asked only once, so that a reader with a cache does not wait for a service that is down."""
        return xxh3_64_intdigest(self._ask(protocol.MANIFEST_ROUTE, patiently=False))

    def changed_checksums(self) -> dict[str, str]:
        words = self._ask(protocol.CHECKSUMS_ROUTE).decode().split()
        return dict(zip(words[::2], words[1::2], strict=True))

    def fetch(self, pieces: Sequence[Piece]) -> Iterator[bytes | memoryview]:
        step = min(protocol.MOST_IMAGES, max(1, REQUEST_BYTES // max(1, *(piece.size for piece in pieces))))
        for folder, group in groupby(pieces, lambda piece: os.path.dirname(piece.file)):
            if folder == INDEX:  # these are read from their start
                yield from (self._ask(f"{protocol.FILES_ROUTE}/{each.file}?size={each.size}") for each in group)
                continue
            numbered = [(int(each.file[len(folder) + 1 : -len(".lmdb")]), each.offset, each.size) for each in group]
            for spans in np.split(np.array(numbered, protocol.SPAN), range(step, len(numbered), step)):
                body = memoryview(self._ask(f"{protocol.STORED_ROUTE}/{os.path.basename(folder)}", spans.tobytes()))
                ends = spans["size"].cumsum().tolist()
                yield from (body[start:end] for start, end in zip([0, *ends], ends, strict=False))

    def _ask(self, route: str, body: bytes | None = None, *, patiently: bool = True) -> bytes:
        if not (self._token and self._token.isascii() and self._token.isprintable()):
            raise ServiceError(f"{self.location} needs a token. Set {TOKEN_VARIABLE}, or pass token= in Python.")
        method, headers = "GET" if body is None else "POST", {"Authorization": f"Bearer {self._token}"}
        for pause in (0, *self._pauses) if patiently else (0,):
            time.sleep(pause)
            try:  # without redirects: the token goes to the address that the user gave, and nowhere else
                response = _pool(os.getpid()).request(
                    method, self.location + route, body, None, headers, redirect=False
                )
            except urllib3.exceptions.HTTPError as error:
                if "CERTIFICATE_VERIFY_FAILED" in (cause := str(error.__cause__ or error)):
                    raise ServiceError(f"{self.location}: {cause}. SSL_CERT_FILE names one to trust.") from None
                continue
            if response.status == 200:
                self._pauses = PAUSES
                return response.data
            if response.status == 404 and route == protocol.CHECKSUMS_ROUTE:  # the first release changes no shard
                return b""
            cause = self._passing_cause(response)
        raise ServiceError(f"{self.location} cannot be reached: {cause}")

    def _passing_cause(self, response: urllib3.BaseHTTPResponse) -> str:
        cause = f"it answers {response.status} {response.reason}"
        with suppress(ValueError, KeyError, TypeError):
            cause = str(json.loads(response.data)["detail"])
        if response.status in PASSING_STATUSES:
            return cause
        if response.status == 410:
            raise DamagedStoreError(f"{self.location}: {cause}", f"is refused ({cause.rstrip('.')})")
        raise ServiceError(self.location + (" does not accept the token." if response.status == 401 else f": {cause}"))


@cache
def _pool(process: int) -> urllib3.PoolManager:
    """One for each process: a forked child must not speak on its parent's sockets."""
    return urllib3.PoolManager(maxsize=16, retries=False, timeout=TIMEOUT)
