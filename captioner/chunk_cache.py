"""Fast tokenizing: captions repeat a few thousand words, so each is analysed only once."""

from collections.abc import Callable
from itertools import chain


class ChunkCache(dict[str, tuple[str, ...]]):
    """The tokens of each chunk of text between spaces. Equal chunks share their strings."""

    def __init__(self, split_chunk: Callable[[str], tuple[str, ...]]) -> None:
        self._split_chunk = split_chunk

    def __missing__(self, chunk: str) -> tuple[str, ...]:
        tokens = self[chunk] = self._split_chunk(chunk)
        return tokens

    def tokens(self, text: str) -> tuple[str, ...]:
        return tuple(chain.from_iterable(map(self.__getitem__, text.split())))
