"""The words that captioners learn and write."""

import unicodedata
from collections.abc import Iterable, Iterator

import regex

from featshard.captioner.chunk_cache import ChunkCache

Caption = tuple[str, ...]

# Marks are vowels in many scripts. "t-shirt", "dog's" and "10:30" stay whole, so that a generated
# caption reads well and is cut like its references when it is scored.
_WORD = regex.compile(r"[\p{L}\p{N}](?:[\p{L}\p{M}\p{N}]|[-'\u200c\u200d](?=[\p{L}\p{M}\p{N}])|(?<=\d)[.,:](?=\d))*")
_PLAIN_CHARACTERS = str.maketrans({"’": "'", "‐": "-", "‑": "-", "\N{SOFT HYPHEN}": ""})
_DETACHED_CLITIC = regex.compile(r" (?=(?:['’](?:s|re|ve|ll|m|d)|n['’]t)(?: |$))", regex.IGNORECASE)


def split_words(captions: Iterable[str]) -> Iterator[Caption]:
    """Each caption in lower case, cut at spaces and punctuation, in any script."""
    cache = ChunkCache(_split_chunk)
    for caption in captions:
        if "'" in caption or "’" in caption:
            caption = _DETACHED_CLITIC.sub("", caption)  # Flickr's files write "dog 's"
        yield cache.tokens(caption)


def _split_chunk(chunk: str) -> Caption:
    return tuple(_WORD.findall(unicodedata.normalize("NFC", chunk.lower()).translate(_PLAIN_CHARACTERS)))
