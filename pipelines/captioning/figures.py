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
from featshard.extract.images import decoded, read_image_file
from featshard.pipelines.captioning.ensemble import Ensemble
from featshard.pipelines.captioning.inputs import Photograph
from featshard.pipelines.captioning.picture_files import PictureFiles
from featshard.pipelines.captioning.sources import Item
from featshard.pipelines.captioning.worker import CaptionJob
from featshard.pipelines.viewing.lettering import font_file_with
from featshard.pipelines.viewing.photo_files import original_photo
from featshard.store import FeatureStore

PHOTO_SIDE = 400


def draw_pictures(
    job: CaptionJob, items: Sequence[Item], captions: Sequence[Caption], rivals: Sequence[Run], files: PictureFiles
) -> None:
    """An ensemble's attention is shown by its first run."""
    photos = [_photo(job.store, item) for item in items]
    columns = [("+".join(each.folder.name for each in job.runs), captions)]
    if files.attention or rivals:
        first = replace(job, runs=job.runs[:1]).captioner()
        source = first.hold([Photograph(item.id, item.path) for item in items]) if job.store is None else job.store
        for photo, each in zip(photos, captions, strict=True) if files.attention else ():
            _, words, concepts = first.ensemble.explain(source, each)
            with files.attention[each.image].draft() as path, _fonts_for([each.caption, *concepts]):
                draw_attention(photo, words, concepts, path)
        for rival in rivals:
            theirs = Ensemble([rival], job.resources).caption(source, [item.id for item in items], job.settings)
            columns.append((rival.folder.name, theirs))
    if files.sheet:
        pairs = [[(name, column[row].caption) for name, column in columns] for row in range(len(items))]
        with files.sheet.draft() as path, _fonts_for(name + text for row in pairs for name, text in row):
            draw_sheet(photos, pairs, path)


def _fonts_for(texts: Iterable[str]) -> AbstractContextManager[None]:
    """Matplotlib takes each letter from the first of these families that has it."""
    files = dict.fromkeys(map(font_file_with, "a" + "".join(texts)))
    return rc_context({"font.family": [get_font(file).family_name for file in files]})


def _photo(store: FeatureStore | None, item: Item) -> NDArray[np.uint8]:
    with (
        decoded(read_image_file(item.path), PHOTO_SIDE)
        if store is None
        else original_photo(store.image(item.id), enough_side=PHOTO_SIDE)
    ) as photo:
        photo.thumbnail((PHOTO_SIDE, PHOTO_SIDE))
        return np.array(photo)
