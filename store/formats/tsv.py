"""The two tab-separated formats: bottom-up attention's and LXMERT's. Arrays are base64."""

import codecs
import io
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pybase64
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from featshard.store.errors import FeatshardError
from featshard.store.formats.rows import NO_LABEL, Features, Row, RowError, as_regions, as_size

LONGEST_LINE = 128 << 20
_ARRAYS = {
    "labels": "<i8",
    "label_scores": "<f4",
    "attributes": "<i8",
    "attribute_scores": "<f4",
    "boxes": "<f4",
    "features": "<f4",
}
_LABEL_COLUMNS = ("labels", "label_scores", "attributes", "attribute_scores")
_HEADER_IDS = (b"image_id", b"img_id", b"id")
_ARCHIVES = (b"PK\x03\x04", b"\x1f\x8b")


class Table(NamedTuple):
    name: str
    columns: Sequence[str]

    def read(self, path: Path) -> Iterator[Row]:
        with io.BufferedReader(io.FileIO(path), 1 << 20) as file:
            if file.peek(4).startswith(_ARCHIVES):
                raise FeatshardError(f"{path} is an archive. Unpack it, and import the TSV files inside.")
            if file.peek(3).startswith(codecs.BOM_UTF8):
                file.read(3)
            for number in count(1):
                line = file.readline(LONGEST_LINE)
                if not line:
                    return
                if len(line) == LONGEST_LINE:
                    while line and not line.endswith(b"\n"):
                        line = file.readline(LONGEST_LINE)
                    yield Row.unreadable("", f"line {number}", f"it is longer than {LONGEST_LINE:,} bytes")
                    continue
                line = line.rstrip()
                name = _unquoted(line[:1024].partition(b"\t")[0])
                if line and name.lower() not in _HEADER_IDS:
                    image, stamp = name.decode(errors="backslashreplace"), xxh3_64_intdigest(line)
                    yield Row(image, f"line {number}", stamp, partial(self._decode, line))

    def write(self, path: Path, images: Iterable[tuple[str, Features]]) -> None:
        with path.open("wb") as file:
            for name, (size, groups) in images:
                regions = groups["regions"]
                rows = len(regions["features"])
                texts = {"id": name, "width": size[0], "height": size[1], "count": rows}
                # What the detector did not say is written as no label, with a score of zero.
                absent = {each: np.full(rows, 0 if "scores" in each else NO_LABEL) for each in _LABEL_COLUMNS}
                cells = (
                    str(texts[column]).encode()
                    if column in texts
                    else pybase64.b64encode((absent | regions)[column].astype(_ARRAYS[column]).tobytes())
                    for column in self.columns
                )
                file.write(b"\t".join(cells) + b"\n")

    def _decode(self, line: bytes) -> Features:
        values = line.split(b"\t")
        if len(values) != len(self.columns):
            other = next((each for each in (BOTTOM_UP, LXMERT) if len(each.columns) == len(values)), None)
            raise RowError(
                f"it has {len(values)} tab-separated columns, and {self.name} has {len(self.columns)}; "
                + (f"it is torn, or its format is {other.name}" if other else "it is torn, or runs into the next row")
            )
        cells = dict(zip(self.columns, map(_unquoted, values), strict=True))
        arrays = {column: _array(column, cell) for column, cell in cells.items() if column in _ARRAYS}
        rows, features, boxes = len(arrays["boxes"]) // 4, arrays.pop("features"), arrays.pop("boxes")
        if cells["count"].removesuffix(b".0") != b"%d" % rows or len(boxes) % 4 or not rows:
            raise RowError("it has no boxes, or not as many as it says")
        if len(features) % rows or any(len(each) != rows for each in arrays.values()):
            raise RowError(f"it is torn: its arrays do not fit its {rows} boxes")
        regions = as_regions(features.reshape(rows, -1), boxes.reshape(rows, 4))
        return Features(as_size(cells["width"], cells["height"]), {"regions": regions | arrays})


BOTTOM_UP = Table("bottom-up", ("id", "width", "height", "count", "boxes", "features"))
LXMERT = Table("lxmert", ("id", "height", "width", *_LABEL_COLUMNS, "count", "boxes", "features"))


def _unquoted(cell: bytes) -> bytes:
    """The original scripts write b'…' around an array when Python 3 runs them."""
    cell = cell.strip(b' "')
    return cell[2:-1] if cell.startswith(b"b'") and cell.endswith(b"'") else cell


def _array(column: str, cell: bytes) -> NDArray[Any]:
    try:
        return np.frombuffer(pybase64.b64decode(cell, validate=True), _ARRAYS[column])
    except ValueError:
        raise RowError(f"it is torn: its {column} are not whole base64 numbers") from None
