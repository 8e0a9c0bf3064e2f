"""Pieces of messages."""

from collections.abc import Collection
from itertools import islice

_EXAMPLES = 3
_LONGEST_EXAMPLE = 120


def examples(names: Collection[str]) -> str:
    """The first few names, quoted so that stray spaces and control characters show."""
    shown = ", ".join(map(quoted, islice(names, _EXAMPLES))) or "nothing"
    return f"{shown} and {len(names) - _EXAMPLES:,} more" if len(names) > _EXAMPLES else shown


def quoted(text: str) -> str:
    return repr(text if len(text) <= _LONGEST_EXAMPLE else f"{text[:_LONGEST_EXAMPLE]}…")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
