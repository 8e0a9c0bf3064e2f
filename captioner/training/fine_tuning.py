"""Starts a run from another's weights, with a vocabulary that has grown."""

from collections import Counter
from collections.abc import Mapping

import torch
from msgspec.structs import replace
from torch import Tensor

from featshard.captioner.config import Inputs, Schedule, small_batch
from featshard.captioner.data.vocabulary import Vocabulary
from featshard.captioner.models.protocol import Captioner
from featshard.captioner.run_folder import Run, RunDescription
from featshard.captioner.training.checkpoint import load_model
from featshard.compute.initialisation import WithoutInitialisation


def fine_tuning_schedule(first: Schedule, train_images: int) -> Schedule:
    """Gentler than training from nothing. The second stage would only learn a few hundred images by heart."""
    images = small_batch(train_images)
    epochs = min(max(150 * images // train_images, 4), 12)
    xe = replace(first.xe, epochs=epochs, patience=epochs, images=images, learning_rate=5e-4)
    scst = replace(first.scst, epochs=3 * (train_images >= 1000), patience=3, images=images, learning_rate=5e-5)
    xe, scst = (replace(each, optimizer="adam", decay="linear") for each in (xe, scst))
    return replace(first, xe=xe, scst=scst)


def grown_inputs(inputs: Inputs, new_words: int) -> Inputs:
    """New words go after the old ones, and before the rows of concepts that no caption used."""
    rows = [row + new_words * (row >= inputs.tokens) for row in inputs.concept_rows]
    return replace(inputs, tokens=inputs.tokens + new_words, concept_rows=rows)


def grown_model(first: Run, grown: RunDescription, counts: Counter[str]) -> Captioner:
    """The first run read and wrote the new words as the unknown token. So each begins as a copy of that token,
    with a share of its probability that follows the word's count."""
    with WithoutInitialisation():
        model = grown.model.build(grown.inputs)
    old, shapes = first.description.inputs.tokens, {name: each.shape for name, each in model.state_dict().items()}
    model.load_state_dict(_widened(load_model(first).state_dict(), shapes, old))
    new_counts = torch.tensor([counts[word] for word in grown.words[len(first.description.words) :]])
    model.output.bias.data[old:] += (new_counts / new_counts.sum()).log()
    return model


def _widened(weights: Mapping[str, Tensor], shapes: Mapping[str, torch.Size], old: int) -> dict[str, Tensor]:
    """An axis that has grown is one of token ids, so a family need not name its tables of words."""
    widened = dict(weights)
    for name, shape in shapes.items():
        for axis, (before, after) in enumerate(zip(weights[name].shape, shape, strict=True)):
            if after != before:
                rows = [*range(old), *[Vocabulary.UNKNOWN] * (after - before), *range(old, before)]
                widened[name] = widened[name].index_select(axis, torch.tensor(rows))
    return widened
