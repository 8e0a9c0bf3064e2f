"""Reads a shard back before it is published."""

import os
from pathlib import Path

from featshard.store.errors import DamagedStoreError
from featshard.store.layout import records


def read_record(path: Path, key: bytes, offset: int, size: int) -> bytes:
    with path.open("rb", buffering=0) as file:
        data = os.pread(file.fileno(), size, offset)
    if not records.is_intact(key, data):
        raise DamagedStoreError(f"{path} does not hold what was just written to it. Is the disk failing?")
    return data
