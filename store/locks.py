"""Keeps a second writer out."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from featshard.store.errors import StoreBusyError


@contextmanager
def exclusively(path: Path, refusal: str) -> Iterator[None]:
    """The system frees the lock when the process ends, however it ends."""
    with path.open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StoreBusyError(f"{refusal} Try again when it has ended.") from None
        try:
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # a forked child may still hold the descriptor
