"""A Parquet file with a row for each image, and a column of nested lists for each field."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from featshard.store.errors import FeatshardError
from featshard.store.formats.tables import Chunk, Table, outside_type
from featshard.store.layout.versions import Field, Version


def write(path: Path, table: Table) -> None:
    version = table.version
    if field := next((each for each in version.fields if np.dtype(each.dtype).kind == "c"), None):
        raise FeatshardError(f"Parquet has no complex numbers, which {version.group} has in {field.name}. Use npy.")
    schema = _rows(version, Chunk([], [])).schema.with_metadata({"featshard.version": version.id})
    # A dictionary or statistics of feature values would cost time and serve nobody.
    with pq.ParquetWriter(path, schema, compression="zstd", use_dictionary=False, write_statistics=["id"]) as writer:
        for chunk in table.chunks():
            writer.write_table(_rows(version, chunk))


def _rows(version: Version, chunk: Chunk) -> pa.Table:
    columns = {
        name: pa.array([getattr(image, name) for image in chunk.images], kind)
        for name, kind in (("id", pa.string()), ("width", pa.int32()), ("height", pa.int32()))
    }
    for field in version.fields:
        arrays = [record[field.name] for record in chunk.records]
        flat = np.concatenate(arrays or [np.empty(0, field.dtype)], axis=None, dtype=outside_type(field))
        name = f"{version.group}.{field.name}" if field.name in columns else field.name
        columns[name] = _nested(values := pa.array(flat), field, lengths := list(map(len, arrays)))
        if names := version.names.get(field.name):
            columns[f"{name}_names"] = _nested(pa.array(names, pa.string()).take(values), field, lengths)
    return pa.table(columns)


def _nested(values: pa.Array, field: Field, lengths: list[int]) -> pa.Array:
    for size in reversed(field.shape[field.is_variable :]):
        values = pa.FixedSizeListArray.from_arrays(values, size)
    if field.is_variable:
        return pa.ListArray.from_arrays(np.cumsum([0, *lengths], dtype=np.int32), values)
    return values
