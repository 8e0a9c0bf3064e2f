"""An image's stored regions and concepts in words, for pictures and the web page."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from featshard.extract.concepts.recipe import PARTS_OF_SPEECH
from featshard.extract.naming.words import is_person
from featshard.store import FeatureStore, NotFoundError
from featshard.store.errors import check_choice
from featshard.store.layout.records import Arrays
from featshard.store.layout.versions import UNLABELLED, group_name
from featshard.store.similarity import MATCHING_IOU, box_iou

LEAST_SCORE = 0.5  # of a label, attribute or concept that is shown or found: below it, it is more likely wrong
CONTENT_WORDS = ("noun", "verb", "adjective")
WEAK_MARK = "*"
Names = dict[str, list[str]]


class Region(NamedTuple):
    corners: tuple[float, float, float, float]
    name: str | None  # such as "red car"
    score: float


class Description(NamedTuple):
    regions: list[Region]  # the named ones first, and of those the best
    concepts: dict[str, float]  # the telling ones, best first
    has_weak_attributes: bool


def describe(store: FeatureStore, image: str, feature_set: str | None = None) -> Description:
    """By default from the store's first set of features."""
    sets = list(dict.fromkeys(store.version(group).feature_set for group in store.groups()))
    if feature_set is not None:
        check_choice("--set", feature_set, list(filter(None, sets)))
    groups = [group_name(feature_set or next(iter(sets), None), kind) for kind in ("regions", "concepts")]
    if feature_set is not None and not set(groups) & set(store.groups()):
        raise NotFoundError(f"The set {feature_set} has neither regions nor concepts, so there is nothing to draw.")
    regions, concepts = (_if_stored(store, image, group) for group in groups)
    names = [store.version(group).names if group in store.groups() else {} for group in groups]
    named = _regions(regions, concepts, *names) if "boxes" in regions else []
    has_weak_attributes = any(f"{WEAK_MARK} " in (each.name or "") for each in named) and "attributes" in concepts
    return Description(named, _concepts(concepts, names[1]) if concepts else {}, has_weak_attributes)


def _if_stored(store: FeatureStore, image: str, group: str) -> Arrays:
    try:
        return store.get(image, group)
    except NotFoundError:
        return {}


def _regions(regions: Arrays, concepts: Arrays, names: Names, concept_names: Names) -> list[Region]:
    """Detections come first. Any other region is named only if it adds a label: six tiles may all show grass."""
    scores = regions.get("label_scores", np.zeros(len(regions["boxes"])))
    is_detection = regions.get("detection_scores", np.ones(len(scores))) >= LEAST_SCORE
    described, seen = [], set()
    for index in np.lexsort((-scores, ~is_detection)).tolist():
        corners, name = regions["boxes"][index], None
        label = _finding(regions, names, "label", index)
        if label and (is_detection[index] or label not in seen):
            attribute = _finding(regions, names, "attribute", index) or _from_captions(corners, concepts, concept_names)
            adds_something = attribute and not _repeats(attribute, label) and not is_person(label)
            name = f"{attribute} {label}" if adds_something else label
            seen.add(label)
        described.append(Region(tuple(corners.tolist()), name, float(scores[index])))
    return sorted(described, key=lambda region: region.name is None)


def _repeats(attribute: str, label: str) -> bool:
    """As in "orange orange" and "snowy snow"."""
    return any(attribute in (word, f"{word}y", f"{word}en") for word in label.split())


def _finding(arrays: Arrays, names: Names, what: str, index: int) -> str | None:
    if f"{what}s" not in arrays or arrays[f"{what}_scores"][index] < LEAST_SCORE:
        return None
    name = names[f"{what}s"][arrays[f"{what}s"][index]]
    return None if name == UNLABELLED else name


def _from_captions(corners: NDArray[Any], concepts: Arrays, names: Names) -> str | None:
    """The trained concepts' adjective for this box. The regions may have been made again since."""
    overlaps = box_iou(corners[None], concepts["boxes"])[0] if "attributes" in concepts else np.zeros(0)
    if overlaps.max(initial=0) < MATCHING_IOU:
        return None
    adjective = _finding(concepts, names, "attribute", int(overlaps.argmax()))
    return adjective and adjective + WEAK_MARK


def _concepts(concepts: Arrays, names: Names) -> dict[str, float]:
    parts = names.get(PARTS_OF_SPEECH)
    return {
        names["words"][word]: score
        for word, score in zip(concepts["words"].tolist(), concepts["scores"].tolist(), strict=True)
        if score >= LEAST_SCORE and (not parts or parts[word] in CONTENT_WORDS)
    }
