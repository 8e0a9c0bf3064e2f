from itertools import product

import pytest
import torch

from featshard.captioner.decoding.search import END, NEVER_SAID, PAD, START, beam_search, sample, search
from featshard.captioner.decoding.steppers import Decoder, EnsembleStepper, ModelStepper
from featshard.captioner.models.rows import Rows
from featshard.captioner.search_settings import SearchSettings
from featshard.store import FeatshardError
from tests.captioner.models.equations import literal_logits
from tests.captioner.models.tiny import tiny_features, tiny_model


def stepper(model, features):
    return ModelStepper(Decoder(model, torch.float64, tabulate=True), features)


def texts(found):
    return [[row[row != PAD].tolist() for row in rows] for rows in found.tokens]


@pytest.mark.parametrize(("length_penalty", "no_repeat"), [(0, 0), (1.0, 0), (0.5, 1), (2.0, 2)])
@pytest.mark.parametrize("name", ["cfg", "sda"])
@torch.no_grad()
def test_a_wide_beam_equals_exhaustive_search(name, length_penalty, no_repeat):
    model, features = tiny_model(name, tokens=7), tiny_features(tokens=7)
    settings = SearchSettings(beam=40, n_best=5, max_words=3, length_penalty=length_penalty, no_repeat=no_repeat)
    found = beam_search(stepper(model, features), settings)
    for image in range(3):
        scores = {}
        for words in (each for length in (1, 2, 3) for each in product([4, 5, 6], repeat=length)):
            runs = [words[start : start + no_repeat] for start in range(len(words) - no_repeat + 1)]
            if not no_repeat or len(set(runs)) == len(runs):
                tokens = [*words, END]
                total = literal_logits(model, features, image, tokens).log_softmax(1)[range(len(tokens)), tokens].sum()
                scores[tuple(tokens)] = float(total) / len(tokens) ** length_penalty
        best = sorted(scores, key=scores.get, reverse=True)[:5]
        assert texts(found)[image] == [list(each) for each in best]
        assert found.scores[image].tolist() == pytest.approx([scores[each] for each in best], abs=1e-4)


@pytest.mark.parametrize(
    "settings", [SearchSettings(n_best=2), SearchSettings(beam=1), SearchSettings(nucleus=0.9, n_best=4)]
)
@pytest.mark.parametrize("name", ["updown", "cfg", "sda"])
def test_a_caption_does_not_depend_on_its_batch(name, settings):
    model, features = tiny_model(name), tiny_features()
    together = texts(search(stepper(model, features), settings, [10, 11, 12]))
    for image in range(3):
        alone = {name: tensor[image : image + 1] for name, tensor in features.items()}
        assert texts(search(stepper(model, alone), settings, [10 + image])) == [together[image]]


@pytest.mark.parametrize("settings", [SearchSettings(n_best=3), SearchSettings(nucleus=1.0, n_best=50)])
def test_special_tokens_and_empty_captions_never_come_out(settings):
    model = tiny_model("updown")
    model.output.bias.data[[*NEVER_SAID, END]] += 20
    for caption in (
        each for of_image in texts(search(stepper(model, tiny_features()), settings, [0, 1, 2])) for each in of_image
    ):
        assert min(caption[:-1]) >= 4
        assert caption[-1] == END


class Fixed:
    image_count, device = 1, torch.device("cpu")

    def __init__(self, *probabilities):
        self.log_probabilities = torch.tensor([0, 0, 1e-9, 0, *probabilities]).log()

    def __call__(self, rows, tokens, parents):
        return self.log_probabilities.repeat(len(rows), 1)


@pytest.mark.parametrize(("nucleus", "shares"), [(1.0, [0.15, 0.5, 0.05, 0.3]), (0.7, [0, 0.625, 0, 0.375])])
def test_sampling_follows_the_nucleus(nucleus, shares):
    draws = torch.linspace(0, 0.99999, 2000)[None, :, None].expand(1, -1, 2)
    words = sample(Fixed(0.15, 0.5, 0.05, 0.3), draws, SearchSettings(nucleus=nucleus, max_words=1)).tokens[0, :, 0]
    assert (words.bincount(minlength=8)[4:] / 2000).tolist() == pytest.approx(shares, abs=0.002)


def test_ties_never_bring_an_unfinished_beam_to_the_front():
    class Coarse:
        image_count, device = 2000, torch.device("cpu")

        def __call__(self, rows, tokens, parents):
            return -torch.randint(1, 4, (len(rows), 8)).float()

    torch.manual_seed(0)
    assert (beam_search(Coarse(), SearchSettings(beam=5)).tokens == END).any(dim=2).all()


def test_an_ensemble_averages_probabilities():
    together = EnsembleStepper([Fixed(0.9, 0.1), Fixed(0.3, 0.7)])(
        Rows(torch.tensor([0]), 1, 1), torch.tensor([START]), None
    )
    assert together[0, 4:].exp().tolist() == pytest.approx([0.6, 0.4])


@pytest.mark.parametrize("options", [{"beam": 0}, {"n_best": 4}, {"nucleus": float("nan")}, {"max_words": 0}])
def test_impossible_settings(options):
    with pytest.raises(FeatshardError):
        SearchSettings(**options)
