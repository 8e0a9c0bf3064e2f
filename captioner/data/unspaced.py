"""Chinese, Japanese, Thai and other text without spaces between its words is taken character by character."""

from collections.abc import Iterable

import regex

_SCRIPTS = "".join(rf"\p{{scx={name}}}" for name in ("Han", "Hiragana", "Katakana", "Thai", "Lao", "Khmer", "Myanmar"))
_LETTER = regex.compile(rf"(?=\p{{L}})[{_SCRIPTS}]\p{{M}}*")
_RUN = regex.compile(rf"(?:{_LETTER.pattern})+")
# Text that someone has cut into words has about two letters a word, or three in Thai.
_LONGER_THAN_WORDS = 4


def is_unspaced(captions: Iterable[str]) -> bool:
    """Decided for all captions at once, so that all are cut alike. An English caption that quotes a sign has no say."""
    letters = runs = 0
    for caption in captions:
        if not caption.isascii() and 2 * (found := len(_LETTER.findall(caption))) > sum(map(str.isalpha, caption)):
            letters += found
            runs += len(_RUN.findall(caption))
    return letters >= _LONGER_THAN_WORDS * max(runs, 1)


def spaced(caption: str) -> str:
    return _LETTER.sub(r" \g<0> ", caption)
