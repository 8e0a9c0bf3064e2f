"""An image's stored regions and concepts in words, for pictures and the web page."""

from typing import NamedTuple

import numpy as np

from featshard.extract.concepts.recipe import PARTS_OF_SPEECH
from featshard.store import FeatureStore, NotFoundError
from featshard.store.layout.records import Arrays
from featshard.store.layout.versions import UNLABELLED
from featshard.store.similarity import MATCHING_IOU, box_iou

LEAST_CONCEPT_SCORE = 0.05
CONTENT_WORDS = ("noun", "verb", "adjective")
WEAK_MARK = "*"
PERSON = "person"  # shown without a guessed adjective: the colour of a coat would read as that of the skin


class Region(NamedTuple):
    corners: tuple[float, float, float, float]
    name: str | None  # such as "red car"
    score: float


class Description(NamedTuple):
    regions: list[Region]  # best first
    concepts: dict[str, float]  # the telling ones, best first
    has_weak_attributes: bool


def describe(store: FeatureStore, image: str) -> Description:
    regions, concepts = (_if_stored(store, image, group) for group in ("regions", "concepts"))
    named = _regions(store, regions, concepts) if "boxes" in regions else []
    return Description(named, _concepts(store, concepts) if concepts else {}, "attributes" in concepts)


def _if_stored(store: FeatureStore, image: str, group: str) -> Arrays:
    try:
        return store.get(image, group)
    except NotFoundError:
        return {}


def _regions(store: FeatureStore, regions: Arrays, concepts: Arrays) -> list[Region]:
    names, scores = store.version("regions").names, regions.get("label_scores", np.zeros(len(regions["boxes"])))
    described = []
    for index in (-scores).argsort(kind="stable"):
        corners = regions["boxes"][index]
        attribute, label = (
            names[field][regions[field][index]] if field in regions else UNLABELLED
            for field in ("attributes", "labels")
        )
        if "attributes" in concepts and label != PERSON:
            overlaps = box_iou(corners[None], concepts["boxes"])[0]  # the regions may have been made again since
            if overlaps.max(initial=0) >= MATCHING_IOU:
                attribute = store.names("concepts", "attributes")[concepts["attributes"][overlaps.argmax()]] + WEAK_MARK
        name = None if label == UNLABELLED else label if attribute == UNLABELLED else f"{attribute} {label}"
        described.append(Region(tuple(corners.tolist()), name, float(scores[index])))
    return described


def _concepts(store: FeatureStore, concepts: Arrays) -> dict[str, float]:
    names = store.version("concepts").names
    parts = names.get(PARTS_OF_SPEECH)
    return {
        names["words"][word]: score
        for word, score in zip(concepts["words"].tolist(), concepts["scores"].tolist(), strict=True)
        if score >= LEAST_CONCEPT_SCORE and (not parts or parts[word] in CONTENT_WORDS)
    }
