"""What the service takes on. Past these limits it refuses within a second."""

import asyncio
import time
from collections import Counter

from fastapi import HTTPException

from featshard.service.connections import Connection
from featshard.store.backends.protocol import MOST_BYTES, MOST_IMAGES

UPLOAD_BYTES = 100 << 20
BODY_BYTES = 4 << 20  # of any other request
QUEUED_UPLOADS = 64
REQUESTS_IN_HAND = 512  # without those that wait for their client
BYTES_IN_ALL = 2 << 30  # of bodies and answers
SMALL_ANSWER_BYTES = 1 << 20  # which is never refused for its size
IDS_A_PAGE = 100_000
GRACE_SECONDS = 0.4  # for which a client may stall while others wait for what it holds
WAIT_SECONDS = 0.8
POLL_SECONDS = 0.05


def check_batch(images: int, size: int = 0) -> None:
    if images > MOST_IMAGES or size > MOST_BYTES:
        raise HTTPException(413, f"A batch holds at most {MOST_IMAGES:,} images and {MOST_BYTES >> 20} MiB. Split it.")


def busy(cause: str) -> HTTPException:
    return HTTPException(503, f"{cause} Try again shortly.", {"Retry-After": "1"})


class Allowance:
    """A quantity that connections borrow for a request. When it runs short, those that have stalled are cut, so that
    they never keep out a client who is ready. For the event loop's thread."""

    def __init__(self, amount: int, refusal: str, always_lent: int = 0) -> None:
        self.used = 0
        self.loans: Counter[Connection] = Counter()
        self._amount, self._refusal, self._always_lent = amount, refusal, always_lent
        self._wanted, self._swept_at = 0, 0.0

    async def borrow(self, connection: Connection, amount: int) -> None:
        deadline = time.monotonic() + WAIT_SECONDS
        self._wanted += amount
        try:
            while amount > self._always_lent and self.used + amount > self._amount:
                if time.monotonic() > deadline:
                    raise busy(self._refusal)
                self._cut_stalled()
                await asyncio.sleep(POLL_SECONDS)
        finally:
            self._wanted -= amount
        self.charge(connection, amount)

    def charge(self, connection: Connection, amount: int) -> None:
        """For what is in use already."""
        self.used += amount
        self.loans[connection] += amount
        self._cut_stalled()

    def give_back(self, connection: Connection) -> None:
        self.used -= self.loans.pop(connection, 0)

    def _cut_stalled(self) -> None:
        if (lacking := self.used + self._wanted - self._amount) <= 0:
            return
        if time.monotonic() - self._swept_at < POLL_SECONDS:  # those that were cut have yet to give back
            return
        self._swept_at = time.monotonic()
        for connection in sorted(self.loans, key=Connection.stalled_for, reverse=True):
            if lacking <= 0 or connection.stalled_for() < GRACE_SECONDS:
                return
            connection.cut()
            lacking -= self.loans[connection]
