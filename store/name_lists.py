"""Reads the file that --from-list names."""

import os
from pathlib import Path

from featshard.store.backends.opening import local_path
from featshard.store.errors import FeatshardError
from featshard.store.names import escaped

MOST_CHARACTERS = 1 << 30


def read_name_list(location: str | os.PathLike[str]) -> list[str]:
    """One name on each line, in their order, without empty lines and repeats. It may come from `find`, through a
    pipe, or from a spreadsheet, with quotes, empty cells and a `sep=` line. `# ` begins a comment."""
    lines = _text(path := local_path(location)).split("\n")
    cells = (line.strip().strip(",;\t ") for line in lines if not line.startswith(("# ", "sep=")))
    unquoted = (cell[1:-1].replace('""', '"').strip() if cell[:1] == cell[-1:] == '"' else cell for cell in cells)
    if not (names := list(dict.fromkeys(map(escaped, filter(None, unquoted))))):
        raise FeatshardError(f"{path} names no image. Put one name on each line.")
    return names


def _text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:  # a file's name can have any bytes
            text = file.read(MOST_CHARACTERS + 1)
    except OSError as error:
        raise FeatshardError(f"{path}: {error.strerror}.") from None
    if len(text) > MOST_CHARACTERS:
        raise FeatshardError(f"{path} is larger than the limit of {MOST_CHARACTERS >> 30} GiB for a list of names.")
    if "\0" in text:
        raise FeatshardError(f"{path} is not UTF-8 text. Save it as UTF-8, with one name on each line.")
    return text
