"""Stored things as people see them."""

import io
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from anyio import CapacityLimiter
from anyio.to_thread import run_sync
from fastapi import HTTPException

from featshard.pipelines.viewing.findings import describe
from featshard.pipelines.viewing.photo_files import original_photo
from featshard.store import FeatshardError, FeatureStore
from featshard.store.formats.rows import extent

if TYPE_CHECKING:
    from featshard.pipelines.captioning.loaded import LoadedCaptioner


def image_view(store: FeatureStore, image: str) -> dict[str, Any]:
    info = store.image(image)
    regions, concepts, has_weak_attributes = describe(store, info.id)
    width, height = extent((info.width, info.height), np.array([region.corners for region in regions]))
    return {
        "id": info.id,
        "width": width,
        "height": height,
        "regions": [{"box": corners, "name": name, "score": score} for corners, name, score in regions],
        "concepts": [{"word": word, "score": score} for word, score in concepts.items()],
        "has_weak_attributes": has_weak_attributes,
    }


def photo_view(store: FeatureStore, image: str, side: int) -> bytes:
    info, encoded = store.image(image), io.BytesIO()
    try:
        with original_photo(info, enough_side=side) as picture:
            picture.thumbnail((side, side))
            plain = picture.copy()  # a decoder may need the metadata of its own image
            plain.info.clear()
            plain.save(encoded, "JPEG", quality=85)
    except FeatshardError:
        raise HTTPException(404, "The photograph is gone, has changed, or was never here.") from None
    return encoded.getvalue()


class Captions:
    """Requests take turns at the model, and wait without holding a thread."""

    def __init__(self, captioner: "LoadedCaptioner") -> None:
        self.name, self._captioner, self._turn = captioner.runs[0].folder.name, captioner, CapacityLimiter(1)

    async def view(self, store: Callable[[], FeatureStore], image: str) -> dict[str, Any]:
        """Each word's `attention` is rows of numbers from 0 to 99, over the whole picture."""
        explain = partial(self._captioner.explain, image, allow_changed=True)  # the page shows stored features
        caption, words, _ = await run_sync(lambda: explain(store=store()), limiter=self._turn)
        return {
            "caption": caption.caption,
            "words": [
                {
                    "word": word,
                    "probability": probability,
                    "attention": None if heat is None else (99 * heat / heat.max(initial=1e-12)).astype(int).tolist(),
                }
                for word, probability, heat, _ in words
            ],
        }
