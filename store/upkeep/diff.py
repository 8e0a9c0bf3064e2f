"""Compares two stores, group by group."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from featshard.store.layout.records import Arrays
from featshard.store.layout.versions import Version, recipe_differences
from featshard.store.reader import FeatureStore
from featshard.store.similarity import MATCHING_IOU, box_iou, cosines

TOP_CONCEPTS = 5
Measures = dict[str, NDArray[Any]]  # for one image: a value for each box, cell or vector


@dataclass(frozen=True)
class Measure:
    mean: float  # over every box, cell or vector
    worst: float  # the lowest mean of one image
    worst_image: str


@dataclass(frozen=True)
class GroupDiff:
    compared: int
    only_in_first: list[str]
    only_in_second: list[str]
    recipe_differences: list[tuple[str, Any, Any]]
    measures: dict[str, Measure]


def diff(
    first: FeatureStore, second: FeatureStore, on_progress: Callable[[int, int], None] = lambda done, total: None
) -> dict[str, GroupDiff]:
    """Images are paired by id, and those left over by content, so a renamed folder still compares."""
    groups = dict.fromkeys(first.groups() + second.groups())
    pairings = {group: _pair(first, second, group) for group in groups}
    total, done = sum(len(pairs) for pairs, _, _ in pairings.values()), 0
    report = {}
    for group, (pairs, only_in_first, only_in_second) in pairings.items():
        sums: dict[str, list[tuple[float, int, str]]] = defaultdict(list)
        versions = [store.version(group) for store in (first, second) if group in store.groups()]
        compare = _comparison(versions[0], versions[-1])
        for ours, theirs in pairs:
            for name, values in compare(first.get(ours, group), second.get(theirs, group)).items():
                if len(values):
                    sums[name].append((float(values.sum(dtype=np.float64)), len(values), ours))
            on_progress(done := done + 1, total)
        recipes = recipe_differences(versions[0].recipe, versions[-1].recipe)
        measures = {name: _measure(of_images) for name, of_images in sums.items()}
        report[group] = GroupDiff(len(pairs), only_in_first, only_in_second, recipes, measures)
    return report


def compare_regions(first: Arrays, second: Arrays) -> Measures:
    """Each box is paired with at most one of the other side's, closest pairs first."""
    overlaps = box_iou(first["boxes"], second["boxes"])
    pairs: dict[int, int] = {}
    for ours, theirs in sorted(np.argwhere(overlaps >= MATCHING_IOU).tolist(), key=lambda pair: -overlaps[*pair]):
        if ours not in pairs and theirs not in pairs.values():
            pairs[ours] = theirs
    matched = cosines(first["features"][list(pairs)], second["features"][list(pairs.values())])
    return {"box_agreement": np.arange(max(overlaps.shape)) < len(pairs), "cosine": matched}


def _pair(first: FeatureStore, second: FeatureStore, group: str) -> tuple[list[tuple[str, str]], list[str], list[str]]:
    ours, theirs = (dict.fromkeys(store.ids(group) if group in store.groups() else ()) for store in (first, second))
    by_content = defaultdict(list)
    for image in theirs:
        if image not in ours:
            by_content[second.image(image).digest].append(image)
    pairs, unpaired = [], []
    for image in ours:
        if image in theirs:
            pairs.append((image, image))
        elif twins := by_content.get(first.image(image).digest):
            pairs.append((image, twins.pop()))
        else:
            unpaired.append(image)
    return pairs, unpaired, [image for twins in by_content.values() for image in twins]


def _comparison(first: Version, second: Version) -> Callable[[Arrays, Arrays], Measures]:
    """By the group's kind, if it has that kind's fields: a user's own group can have any."""
    fields = {field.name for field in first.fields if second.has_field(field.name)}
    if first.kind == "regions" and fields >= {"boxes", "features"}:
        return compare_regions
    if first.kind == "concepts" and "scores" in fields and "words" in first.names.keys() & second.names.keys():
        return lambda ours, theirs: _compare_concepts(_named(ours, first), _named(theirs, second))
    return _compare_fields


def _compare_fields(ours: Arrays, theirs: Arrays) -> Measures:
    measures = {}
    for name, array in (ours | theirs).items():
        is_comparable = name in ours and name in theirs and ours[name].shape == array.shape
        if name == "features" and is_comparable:
            measures["cosine"] = cosines(ours[name], array)
        else:
            equal = np.isclose(ours[name], array, equal_nan=True) if is_comparable else np.zeros(1)
            measures[f"{name}_agreement"] = equal.ravel()
    return measures


def _named(concepts: Arrays, version: Version) -> dict[str, float]:
    return dict(zip((version.names["words"][each] for each in concepts["words"]), concepts["scores"], strict=True))


def _compare_concepts(ours: dict[str, float], theirs: dict[str, float]) -> Measures:
    """By name, since two stores may number their words differently."""
    our_scores, their_scores = (np.array([side.get(word, 0) for word in ours | theirs]) for side in (ours, theirs))
    their_top = list(theirs)[:TOP_CONCEPTS]
    shared = np.array([word in their_top for word in list(ours)[:TOP_CONCEPTS]])
    return {"cosine": cosines(our_scores, their_scores), "top_5_shared": shared}


def _measure(of_images: list[tuple[float, int, str]]) -> Measure:
    worst, worst_image = min((total / count, image) for total, count, image in of_images)
    return Measure(sum(each[0] for each in of_images) / sum(each[1] for each in of_images), worst, worst_image)
