"""Finds images by object, attribute, concept or name."""

import unicodedata
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from featshard.service.live_store import files_of
from featshard.service.per_shard import Index, PerShard
from featshard.store import FeatureStore
from featshard.store.layout.catalog import Catalog
from featshard.store.layout.shard_reading import peek_fields
from featshard.store.layout.versions import UNLABELLED
from featshard.store.snapshot import Snapshot

Kind = Literal["name", "object", "attribute", "concept"]
LEAST_SCORE = 0.1
MOST_TERMS = 8


class Column(NamedTuple):
    group: str
    ids: str
    scores: str


# For each kind, the first of these that the store has.
COLUMNS = {
    "object": [Column("regions", "labels", "label_scores")],
    "attribute": [Column(group, "attributes", "attribute_scores") for group in ("regions", "concepts")],
    "concept": [Column("concepts", "words", "scores")],
}


class _Mentions(NamedTuple):
    ids: NDArray[Any]
    scores: NDArray[np.float16]
    ends: NDArray[np.int32]  # of each record's


class Search:
    def __init__(self) -> None:
        self._indexes = {column: PerShard(partial(_mentions, column)) for each in COLUMNS.values() for column in each}
        self._names: tuple[Catalog, NDArray[Any]] | None = None

    def prepare(self, store: FeatureStore) -> None:
        for column in columns_of(store).values():
            self._index(store, column)

    def find(self, store: FeatureStore, kind: Kind, query: str) -> NDArray[np.intp]:
        """The positions of the images that fit, best first. Terms between commas must all be there."""
        if not (query := _folded(query).strip()):
            return np.arange(len(store))
        if kind == "name":
            return np.flatnonzero(np.strings.find(self._folded_ids(store.snapshot.catalog), query) >= 0)
        if not (column := columns_of(store).get(kind)):
            return np.arange(0)
        names = [_folded(name) for name in store.names(column.group, column.ids)]
        terms = [term.strip() for term in query.split(",") if term.strip()][:MOST_TERMS] or [query]
        scores = np.min([_scores(self._index(store, column), _ids_of(term, names)) for term in terms], axis=0)
        found = np.flatnonzero(scores)
        return found[np.argsort(-scores[found], kind="stable")]

    def _index(self, store: FeatureStore, column: Column) -> Index[_Mentions]:
        return self._indexes[column].of(files_of(store), store.version(column.group).id)

    def _folded_ids(self, catalog: Catalog) -> NDArray[Any]:
        if not (names := self._names) or names[0] is not catalog:
            folded = _folded(catalog.joined_ids()).split("\0")[:-1]
            names = self._names = catalog, np.array(folded, np.dtypes.StringDType())
        return names[1]


def columns_of(store: FeatureStore) -> dict[str, Column]:
    return {
        kind: column
        for kind, columns in COLUMNS.items()
        for column in reversed(columns)
        if column.group in store.groups() and column.ids in store.version(column.group).names
    }


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text.casefold())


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


def _mentions(column: Column, snapshot: Snapshot, version_id: str, entries: NDArray[Any]) -> _Mentions:
    version = snapshot.manifest.series[version_id].version
    path, known = snapshot.shard_path(version_id, entries["shard"][0]), len(version.names[column.ids])
    ids, scores, ends = peek_fields(path, version.fields, entries, column.ids, column.scores)
    kept = np.flatnonzero((scores >= LEAST_SCORE) & (scores <= 1) & (ids >= 0) & (ids < known))
    narrow = ids[kept].astype(np.min_scalar_type(known))
    return _Mentions(narrow, scores[kept].astype(np.float16), kept.searchsorted(ends).astype(np.int32))
