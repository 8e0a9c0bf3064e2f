"""Reads a user's text file."""

from pathlib import Path

from featshard.store.errors import FeatshardError

MAX_FILE_BYTES = 2**30


def read_text(path: Path) -> str:
    """The text without a byte-order mark, with every kind of line end turned into a newline."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise FeatshardError(f"{path}: larger than the limit of {MAX_FILE_BYTES >> 30} GiB for caption data.")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise FeatshardError(
            f'{path}: line {line} is not UTF-8 text. Save the file as UTF-8 ("CSV UTF-8" in a spreadsheet).'
        ) from error
    except OSError as error:
        raise FeatshardError(f"{path}: {error.strerror}") from error
