"""The reader and the writer of each format."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Protocol

from featshard.store.errors import FeatshardError
from featshard.store.formats import FORMATS, npz, tsv
from featshard.store.formats.rows import Features, Row


class Codec(Protocol):
    def read(self, path: Path) -> Iterator[Row]: ...

    def write(self, path: Path, images: Iterable[tuple[str, Features]]) -> None: ...


def codec(name: str) -> Codec:
    if name not in FORMATS:
        raise FeatshardError(f"format is {name!r}; choose from {', '.join(FORMATS)}.")
    if name == "hdf5":
        from featshard.store.formats import hdf5  # slow to import

        return hdf5
    return npz if name == "npz" else tsv.LXMERT if name == "lxmert" else tsv.BOTTOM_UP
