"""A `.npy` file for each field, with a row for each image, and a list that says which image that is."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

import msgspec
import numpy as np
from numpy.lib.format import dtype_to_descr, write_array_header_1_0

from featshard.store.formats.tables import Table, outside_type
from featshard.store.layout.versions import Version

COUNT = "count"


def paths(output: Path, version: Version) -> dict[str, Path]:
    """By field. The output itself holds the features, or else the first field."""
    names = [field.name for field in version.fields] + [COUNT] * any(field.is_variable for field in version.fields)
    main, stem = "features" if "features" in names else names[0], output.name.removesuffix(".npy")
    return {main: output} | {name: output.with_name(f"{stem}.{name}.npy") for name in names if name != main}


def write(drafts: Mapping[str, Path], id_list: Path, table: Table) -> None:
    """Written in order and never mapped, so that memory stays flat and a full disk is an ordinary error."""
    fields, number = table.version.fields, 0
    variable = [field.name for field in fields if field.is_variable]
    layouts = {field.name: (outside_type(field), field.shape_with(table.most_rows)) for field in fields}
    layouts |= {COUNT: (np.dtype(np.int64), ())} if variable else {}
    with ExitStack() as stack, id_list.open("wb") as lines:
        files = {name: stack.enter_context(drafts[name].open("wb")) for name in layouts}
        for name, (dtype, shape) in layouts.items():
            header = {"descr": dtype_to_descr(dtype), "fortran_order": False, "shape": (table.length, *shape)}
            write_array_header_1_0(files[name], header)
        for images, records in table.chunks():
            for field in fields:
                dtype, shape = layouts[field.name]
                rows = np.zeros((len(records), *shape), dtype)
                for row, record in zip(rows, records, strict=True):
                    row[: len(record[field.name])] = record[field.name]
                files[field.name].write(rows.reshape(-1).view(np.uint8).data)
            if variable:
                files[COUNT].write(np.array([len(record[variable[0]]) for record in records], np.int64).data)
            for image, record in zip(images, records, strict=True):
                line = {"id": number, "image": image.id, "width": image.width, "height": image.height}
                lengths = {name: len(record[name]) for name in variable}
                lines.write(msgspec.json.encode(line | ({"rows": lengths} if len({*lengths.values()}) > 1 else {})))
                lines.write(b"\n")
                number += 1
