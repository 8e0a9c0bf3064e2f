"""Each word's usual part of speech, from how English captions use it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from textblob.en.taggers import PatternTagger

USES_TAGGED = 50
_BY_TAG = {
    "NN": "noun",
    "VB": "verb",
    "JJ": "adjective",
    "IN": "preposition",
    "TO": "preposition",
    "PR": "pronoun",
    "DT": "determiner",
}


def parts_of_speech(words: Sequence[str], captions: Iterable[Sequence[str]]) -> list[str]:
    """The tagger takes a word that it does not know, and so any other language's, for a noun."""
    tagger = PatternTagger()
    votes: dict[str, Counter[str]] = defaultdict(Counter)
    undecided = set(words)
    for caption in captions:
        if not undecided.isdisjoint(caption):
            for word, tag in tagger.tag(" ".join(caption), tokenize=False):
                votes[word][_BY_TAG.get(tag[:2], "other")] += 1
                if votes[word].total() >= USES_TAGGED:
                    undecided.discard(word)
    return [max(votes[word], key=votes[word].__getitem__, default="other") for word in words]
