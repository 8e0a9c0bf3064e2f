"""The reader and the writer of each format."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from featshard.store.errors import FeatshardError, check_choice
from featshard.store.formats import IMPORT_FORMATS, npz, tsv
from featshard.store.formats.rows import Features, PassOver, Row
from featshard.store.presence import is_file, is_folder

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"


def read_rows(path: Path, format: str | None, pass_over: PassOver) -> Iterator[Row]:
    """Without a format, by what the path is."""
    evident = _evident_format(path)
    if format is not None:
        check_choice("format", format, IMPORT_FORMATS)
        if evident not in (format, None):
            raise FeatshardError(f"{path} cannot be imported as {format}: its format is {evident}.")
    if (format := format or evident) == "hdf5":
        from featshard.store.formats import hdf5  # slow to import

        return hdf5.read(path, pass_over)
    return npz.read(path, pass_over) if format == "npz" else tsv.read(format, path, pass_over)


def writer_of(format: str) -> Callable[[Path, Iterable[tuple[str, Features]]], None]:
    if format == "hdf5":
        from featshard.store.formats import hdf5

        return hdf5.write
    return npz.write if format == "npz" else partial(tsv.write, format)


def _evident_format(path: Path) -> str | None:
    if is_folder(path) or path.suffix.lower() in (".npz", ".npy"):
        return "npz"
    if not is_file(path):  # a pipe can be read only once
        return None
    with path.open("rb") as file:
        return "hdf5" if file.read(len(_HDF5_SIGNATURE)) == _HDF5_SIGNATURE else None
