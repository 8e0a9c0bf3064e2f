import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.metrics import toolkit_tokens
from featshard.captioner.data import read_caption_file
from featshard.captioner.metrics import ptb_tokenize
from tests.support.shared_data import shared

CASES = {
    "A boy's kite won't fly; it cannot.": "a boy 's kite wo n't fly it can not",
    "The girls' “red” 'hats' -- they’re new...": "the girls red hats they 're new",
    "A bus (blue) [old]": "a bus -lrb- blue -rrb- -lsb- old -rsb-",
    "On Elm St. at 5:54pm.": "on elm st. at 5:54 pm",
    "Mr. O'Neil's U.S.-made T.V. costs $1,000.50!": "mr. o'neil 's u.s.-made t.v. costs $ 1,000.50",
    "A black/white 2.5-inch AT&T and b&w logo": "a black/white 2.5-inch at&t and b & w logo",
    "Rock 'n' roll in the '90s?!": "rock 'n' roll in the '90s ?!",
    "Bus No. 5 says no.": "bus no. 5 says no",
    "J. Doe takes plan B. Then he waits.": "j. doe takes plan b then he waits",
    "A dog.The cat., too": "a dog.the cat. too",
    "A <unk> at 90° &amp; 50% of ½ 🐶": "a <unk> at 90 ° & 50 % of 1/2",
    "Собака, café, कुत्ता": "собака café कुत्ता",
    "At two o’clock O’Neil’s rock ’n’ roll won’t, ma’am": "at two o’clock o’neil 's rock ’n’ roll wo n't ma’am",
    "C’mon, ‘hors d’oeuvres’ in Hawai‘i • the ’90s": "c’mon hors d’oeuvres in hawai‘i • the ’90s",
    " . ": "",
}


def joined(captions):
    return [" ".join(tokens) for tokens in ptb_tokenize(captions)]


@pytest.mark.parametrize("caption", CASES)
def test_rules(caption):
    assert joined([caption]) == [CASES[caption]]


def test_recorded_toolkit_tokens():
    lines = shared("metrics/tokenized.jsonl").read_text(encoding="utf-8").splitlines()
    captions, expected = zip(*map(json.loads, lines), strict=True)
    assert joined(captions) == list(expected)


def test_the_toolkit_agrees_on_flickr8k_and_on_the_cases_above(java):
    references = read_caption_file(shared("data/flickr8k/Flickr8k.token.txt")).references()
    captions = [*CASES, *(caption for image in references.values() for caption in image)]
    assert joined(captions) == toolkit_tokens({"all": captions})["all"]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.text() | st.text("aNst15'.,-/&;<>() "))
def test_any_text_gives_tokens_without_spaces(caption):
    [tokens] = ptb_tokenize([caption])
    assert " ".join(tokens).split() == list(tokens)
