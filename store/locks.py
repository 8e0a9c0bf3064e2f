"""Keeps a second writer out."""

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from featshard.store.errors import StoreBusyError


@contextmanager
def exclusively(path: Path, refusal: str, patience: float = 0) -> Iterator[None]:
    """The system frees the lock when the process ends, however it ends."""
    with path.open("a") as lock:
        deadline = time.monotonic() + patience
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    raise StoreBusyError(f"{refusal} Try again when it has ended.") from None
                time.sleep(0.01)
        try:
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # a forked child may still hold the descriptor
