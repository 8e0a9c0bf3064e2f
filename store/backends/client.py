"""Requests to `featshard serve`, tried again through passing faults."""

import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import TypeVar

import urllib3

from featshard.store.backends.protocol import TOKEN_VARIABLE
from featshard.store.errors import DamagedStoreError, FeatshardError, ServiceError

T = TypeVar("T")
PAUSES = (0.05, 0.2, 0.5, 1, 2, 4, 8, 15, 30)  # seconds: enough for the service to restart
FIRST_CONTACT_PAUSES = PAUSES[:4]  # a mistyped address should not take a minute to say so
PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
TRIES_OF_BAD_BYTES = 3
TIMEOUT = urllib3.Timeout(connect=10, read=120)


class Client:
    """Holds no connection of its own, so it can be forked and pickled."""

    def __init__(self, url: str, token: str | None) -> None:
        try:
            parts = urllib3.util.parse_url(url)
        except urllib3.exceptions.LocationParseError:
            parts = None
        if (
            not parts
            or parts.scheme not in ("http", "https")
            or not parts.host
            or parts.auth
            or parts.query
            or parts.fragment
        ):
            raise FeatshardError(f"A store's URL is like https://host:port, and its token goes in {TOKEN_VARIABLE}.")
        self.url = url.rstrip("/")
        self._token = (token or os.environ.get(TOKEN_VARIABLE, "")).strip()
        if not (self._token and self._token.isascii() and self._token.isprintable()):
            raise ServiceError(f"{self.url} needs a token. Set {TOKEN_VARIABLE}, or pass token= in Python.")
        self._pauses: tuple[float, ...] = FIRST_CONTACT_PAUSES

    def fetch(self, route: str, consume: Callable[[urllib3.BaseHTTPResponse], T], body: bytes | None = None) -> T:
        """`consume` reads the answer, and raises `DamagedStoreError` if a checksum fails. So does this, if
        the bytes stay wrong or the service no longer has them."""
        pauses, bad_answers = iter(self._pauses), 0
        while True:
            try:
                with self._request(route, body) as response:
                    if response.status == 200:
                        try:
                            result = consume(response)
                        except DamagedStoreError:
                            if (bad_answers := bad_answers + 1) == TRIES_OF_BAD_BYTES:
                                raise
                            continue
                        self._pauses = PAUSES
                        return result
                    cause = self._passing_cause(response)
            except urllib3.exceptions.HTTPError as error:
                if "CERTIFICATE_VERIFY_FAILED" in str(error):
                    raise ServiceError(f"{self.url}: {error}. SSL_CERT_FILE names a certificate to trust.") from None
                cause = str(error.__cause__ or error)
            if (pause := next(pauses, None)) is None:
                raise ServiceError(f"{self.url} cannot be reached: {cause}")
            time.sleep(pause)

    def _request(self, route: str, body: bytes | None) -> urllib3.BaseHTTPResponse:
        return _connections(os.getpid()).request(
            "GET" if body is None else "POST",
            self.url + route,
            body=body,
            headers={"Authorization": f"Bearer {self._token}"},
            preload_content=False,
            redirect=False,  # the token goes to the address that the user gave, and nowhere else
        )

    def _passing_cause(self, response: urllib3.BaseHTTPResponse) -> str:
        cause = f"it answers {response.status} {response.reason}"
        with suppress(ValueError, KeyError, TypeError):
            cause = str(json.loads(response.read(4096))["detail"])
        if response.status in PASSING_STATUSES:
            return cause
        if response.status == 401:
            raise ServiceError(f"{self.url} does not accept the token.")
        raise (DamagedStoreError if response.status == 410 else ServiceError)(f"{self.url}: {cause}")


@cache
def _connections(process: int) -> urllib3.PoolManager:
    """One pool for each process: a forked child must not speak on its parent's sockets."""
    return urllib3.PoolManager(maxsize=16, retries=False, timeout=TIMEOUT)
