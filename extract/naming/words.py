"""The words that regions can be given."""

import csv
import unicodedata
from collections.abc import Iterable
from os import PathLike
from pathlib import Path

from featshard.store.errors import FeatshardError
from featshard.store.layout.versions import UNLABELLED

MOST_WORDS = 10_000
LONGEST_WORD = 100  # characters
DEFAULT_LISTS = Path(__file__).parent
# They get no attribute: the colour of a coat would read as that of the skin, and an age would be a guess.
PERSON_WORDS = (
    "person people crowd man men woman women lady guy boy girl child children kid baby player face hand arm hair skin"
)
_JOINERS = dict.fromkeys([0x200C, 0x200D])  # Persian and Indic words need them
Words = str | PathLike[str] | Iterable[str]  # a file with one on each line, or the words themselves


def is_person(label: str, person_words: str = PERSON_WORDS) -> bool:
    """By its last word: a "tennis player" is one, and a "baby carriage" is not."""
    last, words = label.casefold().rpartition(" ")[2], person_words.split()
    return last in words or last.removesuffix("s") in words


def read_words(source: Words, option: str) -> tuple[str, ...]:
    """In their order, without empty lines and repeats."""
    origin, lines = (
        (source, _lines(Path(source).expanduser())) if isinstance(source, str | PathLike) else (option, source)
    )
    words: dict[str, str] = {}
    for number, line in enumerate(lines, 1):
        word = unicodedata.normalize("NFC", " ".join(line.split()))
        if len(word) > LONGEST_WORD or word.casefold() == UNLABELLED or not word.translate(_JOINERS).isprintable():
            raise FeatshardError(
                f"{origin}: entry {number}, {word[:LONGEST_WORD]!r}, cannot be a label. "
                f"A label is up to {LONGEST_WORD} printable characters, and not {UNLABELLED!r}."
            )
        if word:
            words.setdefault(word.casefold(), word)
    if not 1 <= len(words) <= MOST_WORDS:
        raise FeatshardError(f"{origin} must list from 1 to {MOST_WORDS:,} words or phrases, one on each line.")
    return tuple(words.values())


def _lines(path: Path) -> list[str]:
    """A spreadsheet may have saved them, with quotes, empty cells and a `sep=` line. A `#` begins a comment."""
    try:
        if path.stat().st_size > 4 * MOST_WORDS * LONGEST_WORD:
            raise FeatshardError(f"{path} is too large for a list of up to {MOST_WORDS:,} words.")
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise FeatshardError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise FeatshardError(f"{path}: {error.strerror}.") from None
    words = [line.strip().strip(",;\t") if not line.startswith(("#", "sep=")) else "" for line in lines]
    for number, word in enumerate(words, 1):
        if word.count('"') % 2:
            raise FeatshardError(f"{path}: line {number}, {word[:LONGEST_WORD]!r}, has a quote that it does not close.")
        if not word.startswith('"') and any(separator in word for separator in ",;\t"):
            raise FeatshardError(
                f"{path}: line {number}, {word[:LONGEST_WORD]!r}, could be several entries. "
                "Put each on a line of its own, or the whole line in double quotes."
            )
    return [" ".join(next(csv.reader([word]), [])) for word in words]
