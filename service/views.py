"""Stored things as JSON for people."""

from typing import TYPE_CHECKING, Any

import numpy as np

from featshard.pipelines.descriptions import describe
from featshard.store import FeatureStore
from featshard.store.formats.rows import extent

if TYPE_CHECKING:
    from featshard.pipelines.live_captions import LiveCaptions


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


def caption_view(captions: "LiveCaptions", store: FeatureStore, image: str) -> dict[str, Any]:
    """Each word's `attention` is rows of numbers from 0 to 99, over the whole picture."""
    caption, words = captions.caption(store, store.image(image).id)
    return {
        "caption": caption.caption,
        "words": [
            {
                "word": word,
                "probability": probability,
                "attention": None if heat is None else (99 * heat / max(heat.max(), 1e-12)).astype(int).tolist(),
            }
            for word, probability, heat, _ in words
        ],
    }
