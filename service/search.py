"""Finds images by object, attribute, concept or name."""

from contextlib import suppress
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from featshard.extract.naming.words import is_person
from featshard.pipelines.viewing.findings import LEAST_SCORE
from featshard.store import DamagedStoreError, FeatureStore
from featshard.store.layout.versions import UNLABELLED, Version
from featshard.store.per_shard import Index, PerShard
from featshard.store.snapshot import Snapshot, folded

Kind = Literal["name", "object", "attribute", "concept"]
MOST_TERMS = 8


class Column(NamedTuple):
    group: str
    ids: str
    scores: str


# For each kind of search, the first of these that the store has, in a group of this kind.
COLUMNS = {
    "object": [Column("regions", "labels", "label_scores")],
    "attribute": [Column(kind, "attributes", "attribute_scores") for kind in ("regions", "concepts")],
    "concept": [Column("concepts", "words", "scores")],
}


class _Mentions(NamedTuple):
    ids: NDArray[Any]
    scores: NDArray[np.float16]
    ends: NDArray[np.int32]  # of each record's


class Search:
    def __init__(self) -> None:
        self._indexes: dict[Column, PerShard[_Mentions]] = {}

    def prepare(self, store: FeatureStore) -> None:
        for column in columns_of(store).values():
            self._index(store, column)

    def find(self, store: FeatureStore, kind: Kind, query: str) -> NDArray[np.intp]:
        """The positions of the images that fit, best first. Terms between commas must all be there."""
        if not (query := folded(query).strip()):
            return np.arange(len(store))
        if kind == "name":
            return store.ids_containing(query)
        if not (column := columns_of(store).get(kind)):
            return np.arange(0)
        names = [folded(name) for name in store.names(column.group, column.ids)]
        terms = [term.strip() for term in query.split(",") if term.strip()][:MOST_TERMS] or [query]
        scores = np.min([_scores(self._index(store, column), _ids_of(term, names)) for term in terms], axis=0)
        found = np.flatnonzero(scores)
        return found[np.argsort(-scores[found], kind="stable")]

    def _index(self, store: FeatureStore, column: Column) -> Index[_Mentions]:
        return self._indexes.setdefault(column, PerShard(partial(_mentions, column))).of(store, column.group)


def columns_of(store: FeatureStore) -> dict[str, Column]:
    found: dict[str, Column] = {}
    for kind, columns in COLUMNS.items():
        for column in (each._replace(group=group) for each in columns for group in store.groups(each.group)):
            version = store.version(column.group)
            if column.ids in version.names and version.has_field(column.ids) and version.has_field(column.scores):
                found.setdefault(kind, column)
    return found


def intact(store: FeatureStore, kind: Kind, ids: list[str]) -> list[str]:
    """The index has read only the labels, which have no checksum of their own. This reads the whole records."""
    if not (column := columns_of(store).get(kind)):
        return ids
    found = []
    for image in ids:
        with suppress(DamagedStoreError):
            store.get(image, column.group)
            found.append(image)
    return found


def _ids_of(term: str, names: list[str]) -> list[int]:
    """That very name; failing that, the names with a word that begins so."""
    exact = [number for number, name in enumerate(names) if name == term != UNLABELLED]
    return exact or [number for number, name in enumerate(names) if f" {term}" in f" {name}" and name != UNLABELLED]


def _scores(index: Index[_Mentions], wanted: list[int]) -> NDArray[np.float32]:
    """For every image, its best score among these ids."""
    best = np.zeros(index.records + 1, np.float32)  # the last is for images without a record
    for start, (ids, scores, ends) in index.pieces if wanted else ():
        hits = np.flatnonzero(ids == wanted[0] if len(wanted) == 1 else np.isin(ids, wanted))
        np.maximum.at(best, start + ends.searchsorted(hits, side="right"), scores[hits].astype(np.float32))
    return best[index.places]


def _mentions(column: Column, snapshot: Snapshot, version: Version, entries: NDArray[Any]) -> _Mentions:
    has_labels = column.ids == "attributes" and version.has_field("labels")
    ends, ids, scores, *labels = snapshot.peek(version, entries, column.ids, column.scores, *["labels"] * has_labels)
    if has_labels:  # as in pictures, a person has no attribute
        people = [number for number, name in enumerate(version.names.get("labels", [])) if is_person(name)]
        scores = np.where(np.isin(labels[0], people), 0, scores)
    known = len(version.names[column.ids])
    kept = np.flatnonzero((scores >= LEAST_SCORE) & (scores <= 1) & (ids >= 0) & (ids < known))
    narrow = ids[kept].astype(np.min_scalar_type(known))
    return _Mentions(narrow, scores[kept].astype(np.float16), kept.searchsorted(ends).astype(np.int32))
