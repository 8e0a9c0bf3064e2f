"""The versions that imported features get. Their recipe is unknown, so their shape stands in for it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from featshard.extract.detectors.frcnn.spec import ATTRIBUTES, ATTRIBUTES_FILE, OBJECTS
from featshard.extract.detectors.label_lists import OBJECTS_FILE, read_labels
from featshard.store.formats.rows import NO_LABEL, Features, RowError
from featshard.store.layout.records import Arrays
from featshard.store.layout.versions import IMPORTED, UNLABELLED, VARIABLE, Field, Version

Layout = tuple[tuple[str, tuple[Field, ...]], ...]  # the fields of each group
_ID_FIELDS = {"labels": ("object", OBJECTS_FILE, OBJECTS), "attributes": ("attribute", ATTRIBUTES_FILE, ATTRIBUTES)}


def imported_versions(samples: Sequence[Features], detector: str, labels: Path | None) -> dict[str, Version]:
    """By the layout that most samples have: a row that is torn at the right place looks like a narrower one."""
    counts = Counter(map(_layout, samples))
    layout = max(counts, key=lambda each: (counts[each], [field.shape for _, fields in each for field in fields]))
    return {
        group: Version(
            group,
            {IMPORTED: {"detector": detector, "fields": _describe(fields)}},
            fields,
            {field.name: _names(field.name, labels) for field in fields if field.name in _ID_FIELDS},
        )
        for group, fields in layout
    }


def conformed(features: Features, versions: Mapping[str, Version]) -> dict[str, Arrays]:
    """A row's arrays as the versions store them."""
    ours, theirs = tuple((group, version.fields) for group, version in versions.items()), _layout(features)
    if theirs != ours:
        found, expected = ("; ".join(_describe(fields) for _, fields in each) for each in (theirs, ours))
        raise RowError(f"it is torn, or differs from the others: it has {found}, and they have {expected}")
    groups = {group: dict(arrays) for group, arrays in features.groups.items()}
    for group, version in versions.items():
        for field, names in version.names.items():
            ids, unlabelled = groups[group][field], len(names) - 1
            if ((ids < NO_LABEL) | (ids >= unlabelled)).any():
                raise RowError(f"its {field} go beyond the {unlabelled:,} known ones; --labels gives a longer list")
            groups[group][field] = np.where(ids == NO_LABEL, unlabelled, ids).astype(np.int32)
    return groups


def _layout(features: Features) -> Layout:
    def field(group: str, name: str, array: np.ndarray) -> Field:
        shape = (VARIABLE, *array.shape[1:]) if group == "regions" else array.shape
        return Field(name, "int32" if name in _ID_FIELDS else array.dtype.name, shape, sparse=group == "grid")

    return tuple(
        (group, tuple(field(group, *each) for each in arrays.items())) for group, arrays in features.groups.items()
    )


def _describe(fields: Sequence[Field]) -> str:
    return ", ".join(f"{field.name} {field.describe_shape()}" for field in fields)


def _names(field: str, folder: Path | None) -> list[str]:
    kind, file_name, usual_count = _ID_FIELDS[field]
    names = read_labels(folder / file_name) if folder else [f"{kind} {number}" for number in range(usual_count)]
    return [*names, UNLABELLED]
