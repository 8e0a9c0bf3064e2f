"""A version of a feature group: the recipe that made it and the layout of its records."""

import hashlib
import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import msgspec
import numpy as np

GROUPS = ("regions", "grid", "global", "concepts")  # the kinds that featshard extracts
VARIABLE = -1
UNLABELLED = "unlabelled"
IMPORTED = "imported"  # the one key of an imported version's recipe


class Field(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    dtype: str
    shape: tuple[int, ...]  # the first size may be VARIABLE
    sparse: bool = False  # stored as a bit mask and the non-zero values

    @property
    def is_variable(self) -> bool:
        return self.shape[0] == VARIABLE

    def shape_with(self, rows: int) -> tuple[int, ...]:
        return (rows, *self.shape[1:]) if self.is_variable else self.shape

    def describe_shape(self) -> str:
        return "×".join("n" if size == VARIABLE else str(size) for size in self.shape)


def scored_ids(ids: str, scores: str) -> tuple[Field, Field]:
    return Field(ids, "int32", (VARIABLE,)), Field(scores, "float32", (VARIABLE,))


def group_name(feature_set: str | None, kind: str) -> str:
    """A store's first set of features has no name."""
    return f"{feature_set}.{kind}" if feature_set else kind


class Version(msgspec.Struct, frozen=True, dict=True):
    group: str
    recipe: dict[str, Any]
    """Everything that decides the values. Two versions with equal recipes are the same version."""
    fields: tuple[Field, ...]
    names: dict[str, list[str]] = {}
    """For each field of ids, the name of every id."""
    models: dict[str, str] = {}
    """Where the weights came from. Only their digests, in the recipe, tell versions apart."""
    keyed_by_boxes: bool = False
    """Whether records depend on boxes that the user gave, as well as on the image."""
    spec: dict[str, Any] = {}
    """How to build the models again, for `featshard.extract`. It does not tell versions apart."""

    @property
    def feature_set(self) -> str | None:
        return self.group.rpartition(".")[0] or None

    @property
    def kind(self) -> str:
        """The group's name without that of its set: "grid" for "dino.grid"."""
        return self.group.rpartition(".")[2]

    @cached_property
    def id(self) -> str:
        digest = hashlib.sha256(msgspec.json.encode(self.recipe, order="sorted")).hexdigest()
        return f"{self.group}-{digest[:12]}"

    def has_field(self, name: str) -> bool:
        return any(field.name == name for field in self.fields)

    def largest_record(self, rows: int) -> int:
        """Bytes for one image with `rows` regions, if none of its values is zero."""
        total = 0
        for field in self.fields:
            values = math.prod(field.shape_with(rows))
            total += values * np.dtype(field.dtype).itemsize + (values // 8 if field.sparse else 0)
        return total


def recipe_differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[tuple[str, Any, Any]]:
    """(setting, first value, second value) wherever two recipes disagree."""
    ours, theirs = dict(recipe_settings(first)), dict(recipe_settings(second))
    return [(key, ours.get(key), theirs.get(key)) for key in ours | theirs if ours.get(key) != theirs.get(key)]


def describe_differences(first: Mapping[str, Any], second: Mapping[str, Any], there: str, here: str) -> str:
    """A line for each setting that differs, to follow a message's first."""
    return "".join(
        f"\n  {name}: {ours} {there}, {theirs} {here}" for name, ours, theirs in recipe_differences(first, second)
    )


def recipe_settings(recipe: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A nested recipe as (dotted name, value) pairs."""
    for key, value in recipe.items():
        if isinstance(value, Mapping):
            yield from recipe_settings(value, f"{prefix}{key}.")
        else:
            yield prefix + key, list(value) if isinstance(value, tuple) else value
