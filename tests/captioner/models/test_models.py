import numpy as np
import pytest
import torch
from torch.nn import functional

from featshard.captioner.decoding.search import END, NEVER_SAID, PAD, beam_search, sample
from featshard.captioner.decoding.steppers import Decoder, ModelStepper
from featshard.captioner.models.arithmetic import Arithmetic
from featshard.captioner.models.registry import MODELS
from featshard.captioner.search_settings import SearchSettings
from featshard.captioner.training import losses
from tests.captioner.models.equations import literal_logits
from tests.captioner.models.tiny import tiny_features, tiny_model

SMALL = {"normalise_features": True, "add_grid": True}
VARIANTS = [
    *((name, {}) for name in MODELS),
    ("transformer", {"sources": ("global", "grid", "regions"), "grid_side": 2}),
    ("transformer", {"sources": ("regions",)}),
    ("transformer", {"sources": ("grid",)}),
    ("transformer", {"sources": ("global",)}),
    ("updown", {"project_regions": False}),
    ("cfg", {**SMALL, "rectify_regions": True}),
    ("sda", {**SMALL, "cosine_sharpness": 5.0}),
]
TARGETS = torch.tensor(
    [[[4, 5, 2, 0, 0], [8, 7, 6, 3, 2]], [[6, 2, 0, 0, 0], [0] * 5], [[4, 4, 5, 2, 0], [7, 7, 7, 7, 7]]]
)


def captions_of(targets):
    return [(image, row[row != PAD].tolist()) for image, rows in enumerate(targets) for row in rows if row.any()]


def assert_same_loss_and_gradients(model, found, expected):
    torch.testing.assert_close(found, expected)
    for ours, theirs in zip(
        *(torch.autograd.grad(loss, list(model.parameters())) for loss in (found, expected)), strict=True
    ):
        assert theirs.any() or model.config.reads == ("global",)  # attention to one token has no gradient
        torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(("name", "options"), VARIANTS)
def test_cross_entropy_equals_the_equations(name, options, monkeypatch):
    monkeypatch.setattr(losses, "CPU_CHUNK", 7)
    model, features = tiny_model(name, **options), tiny_features()
    expected = sum(
        functional.cross_entropy(
            literal_logits(model, features, image, tokens), torch.tensor(tokens), reduction="sum", label_smoothing=0.1
        )
        for image, tokens in captions_of(TARGETS)
    )
    assert_same_loss_and_gradients(
        model, losses.cross_entropy(model, Arithmetic(torch.float64), features, TARGETS, 0.1), expected
    )


@pytest.mark.parametrize("length", range(1, 10))
def test_the_transformers_padding_adds_nothing_at_any_length(length):
    model, features = tiny_model("transformer"), tiny_features()
    targets = torch.randint(3, 9, (3, 2, 9)) * (
        torch.arange(9) < torch.tensor([[length, 7], [0, 1], [8, 0]])[..., None]
    )
    expected = sum(
        functional.cross_entropy(literal_logits(model, features, image, tokens), torch.tensor(tokens), reduction="sum")
        for image, tokens in captions_of(targets)
    )
    found = losses.cross_entropy(model, Arithmetic(torch.float64), features, targets, 0)
    assert_same_loss_and_gradients(model, found, expected)


@pytest.mark.parametrize("name", ["transformer", "cfg", "sda"])
def test_bfloat16_gives_nearly_the_gradients_of_float32(name):
    def gradients(dtype):
        loss = losses.cross_entropy(model, Arithmetic(dtype), features, TARGETS, 0.1)
        return torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(model.parameters()))])

    model, features = tiny_model(name).float(), tiny_features()
    for parameter in model.parameters():
        parameter.data /= 3
    assert functional.cosine_similarity(gradients(torch.bfloat16), gradients(torch.float32), dim=0) > 0.995


@pytest.mark.parametrize("tabulate", [True, False])
@pytest.mark.parametrize(("name", "options"), VARIANTS)
def test_decoding_equals_the_equations(name, options, tabulate):
    model, features = tiny_model(name, **options), tiny_features()
    step = ModelStepper(Decoder(model, torch.float64, tabulate=tabulate), features)
    found = beam_search(step, SearchSettings(n_best=3, max_words=5))
    for (image, tokens), score in zip(captions_of(found.tokens), found.scores.flatten(), strict=True):
        surprise = functional.cross_entropy(
            literal_logits(model, features, image, tokens), torch.tensor(tokens), reduction="sum"
        )
        assert float(score) == pytest.approx(-surprise.item(), abs=1e-4)


@pytest.mark.parametrize("baseline", ["greedy", "mean"])
@pytest.mark.parametrize("name", ["cfg", "sda", "transformer"])
def test_the_self_critical_gradient(name, baseline):
    def reward(samples, images):
        return (np.asarray(samples) == 5).sum(axis=1) + images / 10

    model, features, images = tiny_model(name), tiny_features(), np.array([7, 3, 9])
    draws, settings = torch.rand(3, 4, 7), SearchSettings(beam=1, max_words=6)
    step = ModelStepper(Decoder(model, torch.float64, tabulate=False), features)
    samples, greedy = sample(step, draws, settings, 0.8).tokens, beam_search(step, settings).tokens[:, 0]
    rewards, expected = reward(samples.flatten(0, 1), images.repeat(4)).reshape(3, 4), 0
    for row, (image, tokens) in enumerate(captions_of(samples[:, :, :6])):
        others = np.delete(rewards[image], row % 4).mean() if baseline == "mean" else reward(greedy, images)[image]
        logits = (
            literal_logits(model, features, image, tokens).index_fill(1, torch.tensor(NEVER_SAID), -torch.inf) / 0.8
        )
        expected += (rewards.flat[row] - others) * functional.cross_entropy(
            logits, torch.tensor(tokens), reduction="sum"
        )
    options = {"images": images, "draws": draws, "reward": reward, "baseline": baseline, "temperature": 0.8}
    found, total = losses.self_critical(model, torch.float64, features, **options)
    assert (samples == END).any(dim=2).all()
    assert total == pytest.approx(rewards.sum())
    assert_same_loss_and_gradients(model, found, expected)


def test_dropout_keeps_the_mean_and_follows_its_generator():
    first, second = (
        Arithmetic(torch.float32, 0.4, torch.Generator().manual_seed(0)).drop(torch.ones(301, 333)) for _ in "12"
    )
    assert torch.equal(first, second)
    assert float((first == 0).float().mean()) == pytest.approx(0.4, abs=0.01)
    assert float(first.mean()) == pytest.approx(1, abs=0.02)


def test_words_are_hidden_only_in_training():
    tokens, generator = torch.full((10_000,), 5), torch.Generator().manual_seed(0)
    hidden = Arithmetic(torch.float32, 0.4, generator).drop_words(tokens, 0.1, PAD)
    assert float((hidden == PAD).float().mean()) == pytest.approx(0.1, abs=0.01)
    assert torch.equal(Arithmetic(torch.float32).drop_words(tokens, 0.1, PAD), tokens)
