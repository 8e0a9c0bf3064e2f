"""Gathers what the caption figures show: photographs, attention and other runs' captions."""

from collections.abc import Sequence
from dataclasses import replace
from urllib.parse import quote

import numpy as np
from numpy.typing import NDArray

from featshard.captioner.caption_files import Caption
from featshard.captioner.figures import draw_attention, draw_sheet
from featshard.captioner.run_folder import Run
from featshard.pipelines.captioning.attention import explain
from featshard.pipelines.captioning.worker import CaptionJob
from featshard.pipelines.paths import PathLike, user_path
from featshard.pipelines.viewing.photo_files import original_photo
from featshard.store import FeatureStore

PHOTO_SIDE = 400


def draw_pictures(
    job: CaptionJob,
    captions: Sequence[Caption],
    rivals: Sequence[Run],
    attention: PathLike | None,
    sheet: PathLike | None,
) -> None:
    """An ensemble's attention is shown by its first run."""
    ids = [each.image for each in captions]
    photos = [_photo(job.store, image) for image in ids]
    if attention:
        worker, folder = replace(job, runs=job.runs[:1]).worker(None), user_path(attention)
        folder.mkdir(parents=True, exist_ok=True)
        for photo, each in zip(photos, captions, strict=True):
            draw_attention(photo, *explain(worker, each), folder / f"{quote(each.image, safe=' ')[-240:]}.png")
    if sheet:
        path = user_path(sheet)
        columns = [("+".join(each.folder.name for each in job.runs), captions)]
        columns += [(rival.folder.name, replace(job, runs=[rival]).worker(None).caption(ids)) for rival in rivals]
        path.parent.mkdir(parents=True, exist_ok=True)
        draw_sheet(photos, [[(name, column[row].caption) for name, column in columns] for row in range(len(ids))], path)


def _photo(store: FeatureStore, image: str) -> NDArray[np.uint8]:
    with original_photo(store.image(image), enough_side=PHOTO_SIDE) as photo:
        photo.thumbnail((PHOTO_SIDE, PHOTO_SIDE))
        return np.array(photo)
