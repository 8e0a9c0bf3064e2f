"""Penn Treebank tokens as the COCO caption toolkit scores them: lower case, without punctuation.

The toolkit's quirks are kept on purpose (brackets stay as `-lrb-`; `dog.The` is one token), since
scores can only be compared with published ones when the tokens are the same.
"""

import re
from collections.abc import Iterable, Iterator

from featshard.captioner.chunk_cache import ChunkCache
from featshard.captioner.metrics import ptb_rules

_PLAIN_WORD = re.compile(r"([A-Za-z]+)(\.|,|)")

# Two readings of a full stop depend on the next word. They are settled before the caption is cut up.
_SENTENCE_OPENERS = (
    "A|About|According|Additionally|After|An|As|At|But|Earlier|He|Her|Here|However|If|In|It|Last|Many|More|"
    "Now|Once|One|Other|Our|She|Since|So|Some|Such|That|The|Their|Then|There|These|They|This|We|What|When|"
    "While|Yet|You"
)
_FINAL_STOP_AFTER_LETTER = re.compile(
    rf"\.(?<=(?<![\w.'/&-])[A-Za-z]\.)(?=\s*$|\s+(?=[A-Z])(?i:{_SENTENCE_OPENERS})\s)"
)
_STOP_BEFORE_NUMBER = re.compile(
    r"\.(?=\s?\d)(?i:(?<=\b(?:no|ca|pp|op)\.)|(?<=\b(?:nos|fig|art)\.)|(?<=\b(?:figs|prop)\.))"
)


def ptb_tokenize(captions: Iterable[str]) -> list[tuple[str, ...]]:
    """The tokens of each caption."""
    cache = ChunkCache(_split_chunk)
    return [cache.tokens(_settle_stops(caption)) for caption in captions]


def _settle_stops(caption: str) -> str:
    if _FINAL_STOP_AFTER_LETTER.search(caption):
        caption = _FINAL_STOP_AFTER_LETTER.sub(" ", caption)
    if _STOP_BEFORE_NUMBER.search(caption):
        caption = _STOP_BEFORE_NUMBER.sub("., ", caption)  # a word keeps its stop before a comma
    return caption


def _split_chunk(chunk: str) -> tuple[str, ...]:
    if plain := _PLAIN_WORD.fullmatch(chunk):
        word = plain[1].lower()
        if word in ptb_rules.FUSED_WORDS:
            return word[:3], word[3:]
        if plain[2] == "." and ptb_rules.ABBREVIATION.fullmatch(chunk):
            return (chunk.lower(),)
        return (word,)
    tokens = _scan(ptb_rules.plain_spelling(chunk))
    return tuple(ptb_rules.treebank_spelling(token).lower() for token in tokens if not ptb_rules.is_punctuation(token))


def _scan(text: str) -> Iterator[str]:
    """At each position the rule that sees furthest wins, and the earlier of two that see equally far."""
    position = 0
    while position < len(text):
        matches = [match for rule in ptb_rules.RULES if (match := rule.match(text, position))]
        if matches:
            best = max(matches, key=lambda match: match.end())
            yield best[1]
            position = best.end(1)
        else:
            position += 1
