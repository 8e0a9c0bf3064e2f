"""Gathers what the caption figures show: photographs, attention and other runs' captions."""

from collections.abc import Sequence
from dataclasses import replace
from urllib.parse import quote

import numpy as np
import torch
from numpy.typing import NDArray

from featshard.captioner.caption_files import Caption
from featshard.captioner.decoding import Decoder, ModelStepper
from featshard.captioner.features import model_features, top_nouns
from featshard.captioner.figures import WordView, draw_attention, draw_sheet
from featshard.captioner.models.rows import Rows
from featshard.captioner.run_folder import Run
from featshard.captioner.search import START
from featshard.extract.grid_pooling import in_unit_square, pooling_weights
from featshard.extract.runtime import Runtime
from featshard.pipelines.caption_worker import CaptionJob, load_decoder
from featshard.pipelines.originals import original_photo
from featshard.pipelines.paths import PathLike, user_path
from featshard.pipelines.run_features import RunFeatures
from featshard.store import FeatureStore

PHOTO_SIDE = 400
HEAT_SIDE = 56


def draw_pictures(
    job: CaptionJob,
    captions: Sequence[Caption],
    rivals: Sequence[Run],
    attention: PathLike | None,
    sheet: PathLike | None,
) -> None:
    """An ensemble's attention is shown by its first run."""
    ids, run = [each.image for each in captions], job.runs[0]
    photos = [_photo(job.store, image) for image in ids]
    if attention:
        decoder, folder = load_decoder(run, Runtime.choose("cpu", "float32"), tabulate=False), user_path(attention)
        folder.mkdir(parents=True, exist_ok=True)
        for photo, each in zip(photos, captions, strict=True):
            draw_attention(
                photo, *explain(run, decoder, job.store, each), folder / f"{quote(each.image, safe=' ')[-240:]}.png"
            )
    if sheet:
        path = user_path(sheet)
        columns = [("+".join(each.folder.name for each in job.runs), captions)]
        columns += [(rival.folder.name, replace(job, runs=[rival]).worker(None).caption(ids)) for rival in rivals]
        path.parent.mkdir(parents=True, exist_ok=True)
        draw_sheet(photos, [[(name, column[row].caption) for name, column in columns] for row in range(len(ids))], path)


def explain(
    run: Run, decoder: Decoder, store: FeatureStore, caption: Caption
) -> tuple[list[WordView], dict[str, float]]:
    """Feeds the caption back to the model, word by word. Also gives the concepts that it was shown."""
    batches, description, info = (
        RunFeatures(run, store).batches([caption.image]),
        run.description,
        store.image(caption.image),
    )
    step = ModelStepper(decoder, model_features(batches, description.inputs, torch.device("cpu")))
    first, words, views = torch.tensor([0]), caption.caption.split(" "), []
    tokens = [START, *run.vocabulary().encode(words)]
    for position, word in enumerate(words):
        log_probabilities = step(Rows(first, 1, 1), torch.tensor([tokens[position]]), first if position else None)
        weights, heat = {name: each[0] for name, each in step.attention.items()}, None
        if "regions" in weights and batches["regions"]["count"][0]:
            boxes = in_unit_square(batches["regions"]["boxes"][0], (info.width, info.height))
            covered = pooling_weights(boxes, HEAT_SIDE, HEAT_SIDE) > 0
            heat = (weights["regions"] @ covered.float()).view(HEAT_SIDE, HEAT_SIDE).numpy()
        elif "grid" in weights:
            heat = weights["grid"].view(batches["grid"]["features"].shape[1:3]).numpy()
        probability = float(log_probabilities[0, tokens[position + 1]].exp())
        views.append(WordView(word, probability, heat, weights["concepts"].tolist() if "concepts" in weights else []))
    if "concepts" not in batches:
        return views, {}
    concepts, names = batches["concepts"], description.features["concepts"].names["words"]
    (rows,), (places,) = top_nouns(concepts, description.inputs)
    return views, {
        names[concepts["words"][0, place]]: float(concepts["scores"][0, place]) for place in places[rows >= 0]
    }


def _photo(store: FeatureStore, image: str) -> NDArray[np.uint8]:
    with original_photo(store.image(image)) as photo:
        photo.thumbnail((PHOTO_SIDE, PHOTO_SIDE))
        return np.array(photo)
