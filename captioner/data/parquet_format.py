"""Reads the rows of a Parquet file, without the pictures that it may hold."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow
from pyarrow import parquet

from featshard.captioner.data.cells import FormatError
from featshard.captioner.data.columns import named_columns
from featshard.captioner.data.records import Record, RowReader

_ROWS_AT_ONCE = 4096


def read_parquet(path: Path, reader: RowReader) -> Iterator[Record]:
    try:
        with path.open("rb") as file:  # given a name, pyarrow may take it for an address
            table = parquet.ParquetFile(file)
            batches = table.iter_batches(_ROWS_AT_ONCE, columns=_needed(table.schema_arrow, reader))
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                yield reader.of_object(row, f"row {number}")
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise FormatError(f"not a whole Parquet file: {error}") from error


def _needed(schema: pyarrow.Schema, reader: RowReader) -> list[str]:
    """Of an embedded picture only its path, and not even that where another column names the image."""
    is_struct = pyarrow.types.is_struct
    pictures = [each.name for each in schema if is_struct(each.type) and {"bytes", "path"} <= set(each.type.names)]
    bulky = ("binary", "float>", "double>")  # pictures and embeddings
    plain = [each.name for each in schema if not any(kind in str(each.type) for kind in bulky)]
    image = named_columns(plain, reader.choice).image
    has_names = image is not None and (reader.choice.image_column or "name" in plain[image].casefold())
    return plain + [f"{name}.path" for name in pictures if not has_names]
