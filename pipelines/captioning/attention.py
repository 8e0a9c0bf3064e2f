"""Where a model looked for each word of a caption."""

import torch
from torch import Tensor
from torch.nn import functional

from featshard.captioner.caption_files import Caption
from featshard.captioner.decoding.search import START
from featshard.captioner.decoding.steppers import Decoder, ModelStepper
from featshard.captioner.explanation import Explanation, WordView
from featshard.captioner.features import model_features, top_nouns
from featshard.captioner.models.rows import Rows
from featshard.extract.grid_pooling import grid_window, in_unit_square, pooling_weights
from featshard.extract.producer import Corners
from featshard.pipelines.run_features import RunFeatures
from featshard.store.formats.rows import extent

HEAT_SIDE = 56


def explain(decoder: Decoder, features: RunFeatures, caption: Caption) -> Explanation:
    """Feeds the caption back to the model, word by word."""
    batches, info = features.batches([caption.image]), features.source.image(caption.image)
    description, device = features.run.description, decoder.model.output.weight.device
    step = ModelStepper(decoder, model_features(batches, description.inputs, device))
    first, words, views = torch.tensor([0], device=device), caption.caption.split(" "), []
    tokens = [START, *features.run.vocabulary().encode(words)]
    for position, word in enumerate(words):
        log_probabilities = step(Rows(first, 1, 1), first + tokens[position], first if position else None)
        weights, heat = {name: each[0].float().cpu() for name, each in step.attention.items()}, None
        if "regions" in weights and "boxes" in batches["regions"] and len(corners := batches["regions"]["boxes"][0]):
            boxes = in_unit_square(corners, extent((info.width, info.height), corners))
            covered = pooling_weights(boxes, HEAT_SIDE, HEAT_SIDE) > 0
            heat = (weights["regions"] @ covered.float()).view(HEAT_SIDE, HEAT_SIDE).numpy()
        elif "grid" in weights:
            cells = weights["grid"]
            cells = cells if cells.dim() == 2 else cells.view(batches["grid"]["features"].shape[1:3])
            heat = _over_picture(cells, grid_window(description.features["grid"], (info.width, info.height))).numpy()
        probability = float(log_probabilities[0, tokens[position + 1]].exp())
        views.append(WordView(word, probability, heat, weights["concepts"].tolist() if "concepts" in weights else []))
    if "concepts" not in step.attention:
        return Explanation(caption, views, {})
    concepts, names = batches["concepts"], description.features["concepts"].names["words"]
    (rows,), (places,) = top_nouns(concepts, description.inputs)
    shown = {names[concepts["words"][0, at]]: float(concepts["scores"][0, at]) for at in places[rows >= 0]}
    return Explanation(caption, views, shown)


def _over_picture(cells: Tensor, window: Corners) -> Tensor:
    """The cells' weights within the window that their grid covers, and none in what the encoder cropped away."""
    centres, (corner, far_corner) = (torch.arange(HEAT_SIDE) + 0.5) / HEAT_SIDE, torch.tensor(window).chunk(2)
    points = torch.stack(torch.meshgrid(centres, centres, indexing="xy"), dim=2)
    places = 2 * (points - corner) / (far_corner - corner) - 1
    heat = functional.grid_sample(cells[None, None], places[None], padding_mode="border", align_corners=False)
    return heat[0, 0] * (places.abs() <= 1).all(dim=2)
