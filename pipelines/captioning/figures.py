"""Gathers what the caption figures show: photographs, attention and other runs' captions."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

import numpy as np
from matplotlib import rc_context
from matplotlib.font_manager import get_font
from numpy.typing import NDArray

from featshard.captioner.caption_files import Caption
from featshard.captioner.figures import draw_attention, draw_sheet
from featshard.captioner.run_folder import Run
from featshard.pipelines.captioning.attention import explain
from featshard.pipelines.captioning.picture_files import PictureFiles
from featshard.pipelines.captioning.worker import CaptionJob
from featshard.pipelines.viewing.lettering import font_file_with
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
            words, concepts = explain(worker, each)
            with files.attention[each.image].draft() as path, _fonts_for([each.caption, *concepts]):
                draw_attention(photo, words, concepts, path)
    if files.sheet:
        columns = [("+".join(each.folder.name for each in job.runs), captions)]
        columns += [(rival.folder.name, replace(job, runs=[rival]).worker(None).caption(ids)) for rival in rivals]
        pairs = [[(name, column[row].caption) for name, column in columns] for row in range(len(ids))]
        with files.sheet.draft() as path, _fonts_for(name + text for row in pairs for name, text in row):
            draw_sheet(photos, pairs, path)


def _fonts_for(texts: Iterable[str]) -> AbstractContextManager[None]:
    """Matplotlib takes each letter from the first of these families that has it."""
    files = dict.fromkeys(map(font_file_with, "a" + "".join(texts)))
    return rc_context({"font.family": [get_font(file).family_name for file in files]})


def _photo(store: FeatureStore, image: str) -> NDArray[np.uint8]:
    with original_photo(store.image(image), enough_side=PHOTO_SIDE) as photo:
        photo.thumbnail((PHOTO_SIDE, PHOTO_SIDE))
        return np.array(photo)
