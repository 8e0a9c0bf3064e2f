"""What the service takes on. Past these limits it refuses at once."""

import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager

from fastapi import HTTPException

from featshard.store.backends.protocol import MOST_BYTES, MOST_IMAGES

UPLOAD_BYTES = 100 << 20
BODY_BYTES = 4 << 20  # of any other request
QUEUED_UPLOADS = 64
OPEN_REQUESTS = 512
ANSWER_BYTES_IN_ALL = 2 << 30
IDS_A_PAGE = 100_000


def check_batch(images: int, size: int = 0) -> None:
    if images > MOST_IMAGES or size > MOST_BYTES:
        raise HTTPException(413, f"A batch holds at most {MOST_IMAGES:,} images and {MOST_BYTES >> 20} MiB. Split it.")


def busy(cause: str) -> HTTPException:
    return HTTPException(503, f"{cause} Try again shortly.", {"Retry-After": "1"})


class Allowance:
    """A quantity that requests borrow while they last."""

    def __init__(self, amount: int, refusal: str) -> None:
        self.used = 0
        self._amount, self._refusal, self._lock = amount, refusal, threading.Lock()

    @contextmanager
    def borrowing(self) -> Iterator[Callable[[int], None]]:
        borrowed = []

        def borrow(amount: int) -> None:
            with self._lock:
                if self.used + amount > self._amount:
                    raise busy(self._refusal)
                self.used += amount
            borrowed.append(amount)

        try:
            yield borrow
        finally:
            with self._lock:
                self.used -= sum(borrowed)

    async def __call__(self) -> AsyncIterator[Callable[[int], None]]:
        """As a FastAPI dependency, which ends once the answer is sent."""
        with self.borrowing() as borrow:
            yield borrow
