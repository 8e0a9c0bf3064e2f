"""Writing that survives a crash."""

import os
import secrets
from collections.abc import Iterable
from pathlib import Path

from featshard.store.presence import exists


def write_atomically(path: Path, content: bytes | Iterable[bytes]) -> None:
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.draft")
    try:
        with draft.open("wb") as file:
            file.writelines([content] if isinstance(content, bytes) else content)
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def replace_durably(draft: Path, target: Path) -> None:
    """Move a finished file into place, so that it is there after a loss of power."""
    sync(draft)
    if not exists(target.parent):
        target.parent.mkdir(parents=True)
        sync(target.parent.parent)
    draft.replace(target)
    sync(target.parent)


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
