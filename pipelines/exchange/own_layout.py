"""The version that a user's own arrays get, and those arrays as it stores them."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from featshard.store.errors import FeatshardError
from featshard.store.formats.rows import RowError
from featshard.store.layout.records import Arrays, is_finite
from featshard.store.layout.versions import GROUPS, VARIABLE, Field, Version
from featshard.store.wording import examples

OWN = "own arrays"  # the one key of such a version's recipe
LARGEST_RECORD = 1 << 30
_TAKEN_GROUPS = (*GROUPS, "id")  # "id" is beside the groups in a FeatureDataset's item
_GROUP = re.compile(r"(?!.*-[0-9a-f]{12}\Z)[A-Za-z0-9][\w-]{0,63}", re.ASCII)  # unlike a version's id or a set's group
_FIELD = re.compile(r"(?!__)\w[\w.-]{0,63}")


def check_group_name(group: str) -> None:
    if not isinstance(group, str) or not _GROUP.fullmatch(group):
        raise FeatshardError(f"{group!r} cannot name a group. Use up to 64 ASCII letters, digits, - and _.")
    if group.lower() in _TAKEN_GROUPS:
        raise FeatshardError(f"featshard uses the name {group!r} itself. Give another, such as my_{group}.")


def as_arrays(values: Any) -> Arrays:
    """Copies, since the caller may fill the same buffers for its next row."""
    if not isinstance(values, Mapping) or not values:
        raise RowError('its arrays are not a dictionary of fields, such as {"features": array}')
    arrays = {name: _as_array(name, value) for name, value in values.items()}
    if (size := sum(array.nbytes for array in arrays.values())) > LARGEST_RECORD:
        raise RowError(f"its arrays have {size:,} bytes, and the limit is {LARGEST_RECORD:,}")
    return arrays


def own_version(group: str, samples: Sequence[Arrays], variable: Collection[str] | None) -> Version:
    """By what most of the samples have, so that an odd first row does not decide."""
    usual = Counter(map(frozenset, samples)).most_common(1)[0][0]
    samples = [each for each in samples if each.keys() == usual]
    for name in samples[0]:
        if name == "count":
            raise FeatshardError("A field cannot be called 'count', which `batch` adds itself. Give it another name.")
        if not isinstance(name, str) or not _FIELD.fullmatch(name):
            raise FeatshardError(f"{name!r} cannot name a field. Use up to 64 letters, digits, dots, - and _.")
    if unknown := sorted(set(variable or ()) - usual):
        raise FeatshardError(f"variable= names {examples(unknown)}, but the rows have {examples(samples[0])}.")
    fields = tuple(_field(name, samples, variable) for name in samples[0])
    return Version(group, {OWN: {field.name: f"{field.describe_shape()} {field.dtype}" for field in fields}}, fields)


def conformed(arrays: Arrays, fields: Sequence[Field]) -> Arrays:
    names = [field.name for field in fields]
    if arrays.keys() != set(names):
        raise RowError(f"its fields are {list(arrays)}, and the group's are {names}")
    return {field.name: _typed(_shaped(arrays[field.name], field), field) for field in fields}


def _as_array(name: str, value: Any) -> NDArray[Any]:
    try:
        array = np.array(_without_tensors(value))
    except (ValueError, TypeError, RuntimeError) as error:
        raise RowError(f"its {name} is not an array: {error}") from None
    if array.dtype.kind not in "biufc" or array.dtype.char in "gG":  # a long double differs between machines
        raise RowError(f"its {name} holds {array.dtype.name}, not numbers of a type that can be stored")
    array = array.astype(array.dtype.name, order="C", copy=False)  # in this machine's byte order
    if not is_finite(array) or np.ma.is_masked(value):
        raise RowError(f"its {name} holds NaN, infinity or a masked value")
    if 0 in array.shape[1:]:
        raise RowError(f"its {name} has the shape {array.shape}, and only the first size may be 0")
    return array


def _without_tensors(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_without_tensors(each) for each in value]
    if not hasattr(value, "detach"):
        return value
    try:
        return value.numpy(force=True)
    except TypeError:  # NumPy lacks bfloat16 and the 8-bit floats, and float32 holds them exactly
        return value.float().numpy(force=True)


def _field(name: str, samples: Sequence[Arrays], variable: Collection[str] | None) -> Field:
    every = [each[name] for each in samples]
    arrays = [array for array in every if array.shape != (0,)] or every  # `[]` tells neither type nor shape
    dtype = Counter(array.dtype for array in arrays).most_common(1)[0][0]
    if dtype.kind == "i" and any(array.dtype == np.float64 for array in arrays):  # Python's 1 beside its 0.5
        dtype = np.dtype(np.float64)
    rest = Counter(array.shape[1:] for array in arrays).most_common(1)[0][0]
    length = Counter(len(np.atleast_1d(array)) for array in arrays).most_common(1)[0][0]
    varies = _seems_to_vary(name, samples, dtype) if variable is None else name in variable
    return Field(name, dtype.name, (VARIABLE if varies or not length else length, *rest))


def _seems_to_vary(name: str, samples: Sequence[Arrays], dtype: np.dtype[Any]) -> bool:
    """Anything may, but for a number and an embedding: there another length is a mistake."""
    shapes = Counter(each[name].shape for each in samples)
    usual, count = shapes.most_common(1)[0]
    if len(usual) > 1 or (0,) in shapes or 2 * count <= len(samples):
        return True
    if usual and dtype.kind not in "fc":  # such as a caption's token ids
        return True
    return (
        bool(usual)
        and all(  # such as a score for each box
            any(other.ndim > 1 and other.shape[:1] == each[name].shape for other in each.values()) for each in samples
        )
    )


def _shaped(array: NDArray[Any], field: Field) -> NDArray[Any]:
    array = np.atleast_1d(array)
    if field.is_variable and array.shape == (0,):
        return array.reshape(field.shape_with(0))
    if array.shape != field.shape_with(len(array)):
        hint = f"; a new group with variable=[{field.name!r}] takes both" if array.shape[1:] == field.shape[1:] else ""
        raise RowError(f"its {field.name} has the shape {array.shape}, not the group's {field.describe_shape()}{hint}")
    return array


def _typed(array: NDArray[Any], field: Field) -> NDArray[Any]:
    """Another type is taken only if no value changes."""
    if array.dtype == field.dtype:
        return array
    if array.dtype.kind != "c" or np.dtype(field.dtype).kind == "c":
        with np.errstate(all="ignore"):
            converted = array.astype(field.dtype)
        if converted.tolist() == array.tolist():  # Python compares an integer with a float exactly
            return converted
    raise RowError(f"its {field.name} is {array.dtype}, with values that the group's {field.dtype} cannot hold exactly")
