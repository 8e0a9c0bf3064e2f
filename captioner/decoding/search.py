"""Batched beam search and sampling. They know a model only as a step function."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from featshard.captioner.data.vocabulary import Vocabulary
from featshard.captioner.models.rows import Rows
from featshard.captioner.search_settings import SearchSettings

PAD, START, END = Vocabulary.PAD, Vocabulary.START, Vocabulary.END
NEVER_SAID = [PAD, START, Vocabulary.UNKNOWN]


class Stepper(Protocol):
    """A model at work on a batch of images."""

    image_count: int
    device: torch.device

    def __call__(self, rows: Rows, tokens: Tensor, parents: Tensor | None) -> Tensor:
        """Log probabilities of the word after `tokens`. Each row continues its parent among the previous
        call's rows, or begins afresh."""


class Found(NamedTuple):
    tokens: Tensor  # (images, captions, steps), with the end token if it was reached, then padding
    scores: Tensor  # (images, captions): log probabilities, after any length penalty


def beam_search(step: Stepper, settings: SearchSettings) -> Found:
    """A finished beam keeps its place and its score, and costs nothing further."""
    images, beam, device = step.image_count, settings.beam, step.device
    scores = torch.full((images, beam), -torch.inf, device=device)
    scores[:, 0] = 0
    history = torch.zeros(images * beam, 0, dtype=torch.long, device=device)
    first_places = torch.arange(images, device=device)[:, None] * beam
    places, tokens, parents = first_places[:, 0], torch.full((images,), START, device=device), None
    for _ in range(settings.max_words + 1):
        log_probabilities = _allowed(step(Rows(places, images, beam), tokens, parents), history[places], settings)
        best = log_probabilities.topk(min(beam, log_probabilities.shape[1]), dim=1)
        # A beam that is not running offers only itself, followed by padding.
        gains = scores.new_full((images * beam, best.values.shape[1]), -torch.inf)
        gains[:, 0] = 0
        gains[places] = best.values.to(gains.dtype)
        words = torch.full_like(gains, PAD, dtype=torch.long).index_copy_(0, places, best.indices)
        scores, chosen = (scores.view(-1, 1) + gains).view(images, -1).topk(beam, dim=1)
        origins = (first_places + chosen // gains.shape[1]).flatten()
        tokens = words.view(images, -1).gather(1, chosen)
        history = torch.cat([history[origins], tokens.view(-1, 1)], dim=1)
        running = (tokens != END) & (tokens != PAD) & scores.isfinite()
        if not settings.length_penalty:  # scores only fall, so finished beams in front stay there
            beaten = running & ((~running).cumsum(dim=1) >= settings.n_best)
            scores, running = scores.masked_fill(beaten, -torch.inf), running & ~beaten
        row_of_place = torch.zeros_like(origins).index_copy_(0, places, torch.arange(len(places), device=device))
        places = running.flatten().nonzero()[:, 0]
        if not len(places):
            break
        tokens, parents = tokens.flatten()[places], row_of_place[origins[places]]
    return _best_first(Found(history.view(images, beam, -1), scores), settings)


def sample(
    step: Stepper,
    draws: Tensor,
    settings: SearchSettings,
    temperature: float = 1.0,
    trace: list[tuple[Tensor, Tensor]] | None = None,
) -> Found:
    """`draws` is (images, captions, steps) uniform numbers, which decide the words. An image's captions share a
    row of the model for as long as they agree. `trace` gets each step's running captions, and their rows."""
    (images, count, steps), device = draws.shape, step.device
    history = torch.full((images * count, steps), PAD, device=device)
    scores = torch.zeros(images * count, device=device)
    running = torch.arange(images * count, device=device)
    places, row_of = running[::count], running // count
    tokens, parents = torch.full_like(places, START), None
    for position, draw in enumerate(draws.flatten(0, 1).to(device).unbind(dim=1)):
        of_rows = _allowed(step(Rows(places, images, count), tokens, parents), history[places, :position], settings)
        drawn = _draw(of_rows.index_select(0, row_of) / temperature, draw[running], settings.nucleus or 1)
        history[running, position] = drawn
        scores[running] += of_rows[row_of, drawn].to(scores.dtype)
        if trace is not None:
            trace.append((running, row_of))
        if not len(going_on := (drawn != END).nonzero()[:, 0]):
            break
        running, words = running[going_on], of_rows.shape[1]
        branches, row_of = (row_of * words + drawn)[going_on].unique(return_inverse=True)
        parents, tokens = branches // words, branches % words
        places = torch.zeros_like(branches).scatter_reduce_(0, row_of, running, "amax")
    return Found(history.view(images, count, steps), scores.view(images, count))


def search(step: Stepper, settings: SearchSettings, image_seeds: list[int]) -> Found:
    """Each image samples from a seed of its own, so that its captions do not depend on its batch."""
    if settings.nucleus is None:
        return beam_search(step, settings)
    generators = (torch.Generator().manual_seed(seed) for seed in image_seeds)
    draws = torch.stack([torch.rand(settings.n_best, settings.max_words + 1, generator=each) for each in generators])
    return _best_first(sample(step, draws, settings), settings)


def _allowed(log_probabilities: Tensor, history: Tensor, settings: SearchSettings) -> Tensor:
    said, size = history.shape[1], settings.no_repeat
    log_probabilities[:, NEVER_SAID] = -torch.inf
    if not said:
        log_probabilities[:, END] = -torch.inf
    if 0 < size <= said:
        runs = history.unfold(1, size, 1)
        would_repeat = (runs[:, :, :-1] == history[:, None, said - size + 1 :]).all(dim=2)
        log_probabilities.scatter_(1, runs[:, :, -1].where(would_repeat, PAD), -torch.inf)
    if said == settings.max_words:
        log_probabilities[:, END + 1 :] = -torch.inf
    return log_probabilities


def _draw(log_probabilities: Tensor, draws: Tensor, nucleus: float) -> Tensor:
    probabilities, words = log_probabilities.softmax(dim=1), None
    if nucleus < 1:
        probabilities, words = probabilities.sort(dim=1, descending=True, stable=True)
        probabilities = probabilities * (probabilities.cumsum(dim=1) - probabilities < nucleus)
    totals = probabilities.cumsum(dim=1)
    # The first total to reach a positive number always belongs to a word that can be drawn.
    drawn = torch.searchsorted(totals, (1 - draws[:, None]).to(totals.dtype) * totals[:, -1:])
    return (drawn if words is None else words.gather(1, drawn))[:, 0]


def _best_first(found: Found, settings: SearchSettings) -> Found:
    lengths = (found.tokens != PAD).sum(dim=2)
    scores, order = (found.scores / lengths**settings.length_penalty).sort(dim=1, descending=True, stable=True)
    return Found(found.tokens.take_along_dim(order[:, : settings.n_best, None], dim=1), scores[:, : settings.n_best])
