"""Gathers what the caption figures show: photographs, attention and other runs' captions."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from featshard.captioner.caption_files import Caption
from featshard.captioner.figures import draw_attention, draw_sheet
from featshard.captioner.run_folder import Run
from featshard.pipelines.captioning.attention import explain
from featshard.pipelines.captioning.picture_files import PictureFiles
from featshard.pipelines.captioning.worker import CaptionJob
from featshard.pipelines.viewing.photo_files import original_photo
from featshard.store import FeatureStore

PHOTO_SIDE = 400


def draw_pictures(job: CaptionJob, captions: Sequence[Caption], rivals: Sequence[Run], files: PictureFiles) -> None:
    """An ensemble's attention is shown by its first run."""
    ids = [each.image for each in captions]
    photos = [_photo(job.store, image) for image in ids]
    if files.attention:
        worker = replace(job, runs=job.runs[:1]).worker(None)
        for photo, each in zip(photos, captions, strict=True):
            with files.attention[each.image].draft() as path:
                draw_attention(photo, *explain(worker, each), path)
    if files.sheet:
        columns = [("+".join(each.folder.name for each in job.runs), captions)]
        columns += [(rival.folder.name, replace(job, runs=[rival]).worker(None).caption(ids)) for rival in rivals]
        pairs = [[(name, column[row].caption) for name, column in columns] for row in range(len(ids))]
        with files.sheet.draft() as path:
            draw_sheet(photos, pairs, path)


def _photo(store: FeatureStore, image: str) -> NDArray[np.uint8]:
    with original_photo(store.image(image), enough_side=PHOTO_SIDE) as photo:
        photo.thumbnail((PHOTO_SIDE, PHOTO_SIDE))
        return np.array(photo)
