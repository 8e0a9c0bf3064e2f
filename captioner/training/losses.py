"""The two stages' losses, as sums, so that workers' gradients add up to the whole batch's."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from featshard.captioner.config import Baseline
from featshard.captioner.decoding.search import END, NEVER_SAID, PAD, START, beam_search, sample
from featshard.captioner.decoding.steppers import Decoder, ModelStepper
from featshard.captioner.metrics.reward import CiderReward
from featshard.captioner.models.arithmetic import Arithmetic
from featshard.captioner.models.protocol import Captioner, Tensors
from featshard.captioner.models.rows import Packed
from featshard.captioner.search_settings import SearchSettings

CPU_CHUNK = 192


class _Distribution(NamedTuple):
    temperature: float = 1.0
    banned: Sequence[int] = ()
    smoothing: float = 0.0


def cross_entropy(model: Captioner, maths: Arithmetic, features: Tensors, targets: Tensor, smoothing: float) -> Tensor:
    """`targets` is (images, captions, steps)."""
    return _surprises(model, maths, features, Packed.of(targets, START, PAD), _Distribution(smoothing=smoothing)).sum()


def self_critical(
    model: Captioner,
    dtype: torch.dtype,
    features: Tensors,
    *,
    images: np.ndarray,
    draws: Tensor,
    reward: CiderReward,
    baseline: Baseline,
    temperature: float,
) -> tuple[Tensor, float]:
    """The loss, and the samples' total reward. `images` are the reward's indexes, and `draws` is (images,
    samples, steps). There is no dropout. A recurrent model's gradient goes back through the very pass that sampled."""
    settings = SearchSettings(beam=1, max_words=draws.shape[2] - 1)
    step = ModelStepper(Decoder(model, dtype, tabulate=False), features, recording=model.is_recurrent)
    # The end token at the limit is forced, not chosen, so it needs no step.
    trace: list[tuple[Tensor, Tensor]] = []
    chosen = sample(step, draws[:, :, :-1], settings, temperature, trace).tokens
    is_cut = (chosen[:, :, -1:] != PAD) & (chosen[:, :, -1:] != END)
    samples, step.recording = torch.cat([chosen, torch.where(is_cut, END, PAD)], dim=2), False
    count = samples.shape[1]
    rewards = reward(samples.flatten(0, 1).cpu(), images.repeat(count)).reshape(-1, count)
    if baseline == "greedy":
        expected = reward(beam_search(step, settings).tokens[:, 0].cpu(), images)[:, None]
    else:
        expected = (rewards.sum(axis=1, keepdims=True) - rewards) / (count - 1)  # of the other samples
    advantages = torch.from_numpy(rewards - expected).to(samples.device).flatten()
    distribution, words = _Distribution(temperature, NEVER_SAID), chosen.flatten(0, 1)
    if model.is_recurrent:
        steps = enumerate(zip(step.logits, trace, strict=True))
        parts = [
            _Surprise.apply(logits.index_select(0, rows), words[running, position], distribution)
            for position, (logits, (running, rows)) in steps
        ]
        surprises, of_sample = torch.cat(parts), torch.cat([running for running, _ in trace])
    else:
        captions = Packed.of(chosen, START, PAD)
        surprises = _surprises(model, Arithmetic(dtype), features, captions, distribution)
        of_sample = captions.tokens.places // len(captions.sizes)
    return surprises @ advantages[of_sample].to(surprises.dtype), float(rewards.sum())


def _surprises(
    model: Captioner, maths: Arithmetic, features: Tensors, captions: Packed, distribution: _Distribution
) -> Tensor:
    """Of each packed token. On a CPU, a few at a time: all the logits at once would not fit its cache."""
    hidden = model(maths, model.encode(maths, features), captions)
    size = len(hidden) if hidden.is_cuda else CPU_CHUNK
    chunks = zip(hidden.split(size), captions.targets.split(size), strict=True)
    return torch.cat([_Surprise.apply(model.logits(maths, part), words, distribution) for part, words in chunks])


class _Surprise(torch.autograd.Function):
    """Cross-entropy that works out its gradient at once, while the probabilities are in the cache."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, distribution: _Distribution) -> Tensor:
        temperature, banned, smoothing = distribution
        exact, rows = (
            torch.promote_types(logits.dtype, torch.float32),
            torch.arange(len(targets), device=targets.device),
        )
        tempered = logits if temperature == 1 else logits.to(exact) / temperature
        if banned:
            tempered = tempered.index_fill(1, torch.tensor(banned, device=targets.device), -torch.inf)
        log_probabilities = tempered.log_softmax(dim=1, dtype=exact)
        surprises = -log_probabilities[rows, targets]
        if smoothing:
            surprises = surprises.lerp(-log_probabilities.mean(dim=1), smoothing)
        gradient = log_probabilities.exp_().sub_(smoothing / logits.shape[1])
        gradient[rows, targets] -= 1 - smoothing
        ctx.save_for_backward(gradient.to(logits.dtype))
        ctx.temperature = temperature
        return surprises

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor, None, None]:
        (gradient,) = ctx.saved_tensors
        return gradient * (weights[:, None] / ctx.temperature).to(gradient.dtype), None, None
