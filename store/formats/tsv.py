"""The tab-separated formats: bottom-up attention's, LXMERT's and Oscar's. Arrays are base64."""

import codecs
import io
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pybase64
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from featshard.store.errors import FeatshardError
from featshard.store.formats.named_arrays import role_of
from featshard.store.formats.rows import NO_LABEL, UNKNOWN_SIZE, Features, PassOver, Row, RowError, as_regions, as_size
from featshard.store.wording import counted, examples, quoted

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
_ARCHIVES = (b"PK\x03\x04", b"\x1f\x8b")
_LONGEST_HEADER = 1024
_LARGEST_FEATURE = 65_504
_LARGEST_COORDINATE = 1e7

Columns = Sequence[str | None]  # None is a column that is not read
LAYOUTS: Mapping[str, Sequence[Sequence[str]]] = {
    "bottom-up": [("id", "width", "height", "count", "boxes", "features")],
    "lxmert": [("id", "height", "width", *_LABEL_COLUMNS, "count", "boxes", "features")],
    "oscar": [("id", "json"), ("id", "count", "features")],
}


def read(format: str | None, path: Path, pass_over: PassOver) -> Iterator[Row]:
    """A header says which columns there are. Without one the format does, and without that their number."""
    header: Columns | None = None
    for number, line in _lines(path):
        if line is None:
            yield Row.unreadable("", f"line {number}", f"it is longer than {LONGEST_LINE:,} bytes")
        elif (named := _header(line, pass_over)) is not None:
            header = named or header
        elif line:
            column = header.index("id") if header else 0
            cell = b"".join(line.split(b"\t", column + 1)[column : column + 1])
            name = _unquoted(cell[:_LONGEST_HEADER]).decode(errors="backslashreplace")
            yield Row(
                name, f"line {number}", xxh3_64_intdigest(line), partial(_decode, line, format, header, pass_over)
            )


def write(format: str, path: Path, images: Iterable[tuple[str, Features]]) -> None:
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
                for column in LAYOUTS[format][0]
            )
            file.write(b"\t".join(cells) + b"\n")


def _lines(path: Path) -> Iterator[tuple[int, bytes | None]]:
    """By number, and None for one that is too long."""
    with io.BufferedReader(io.FileIO(path), 1 << 20) as file:
        if file.peek(4).startswith(_ARCHIVES):
            raise FeatshardError(f"{path} is an archive. Unpack it, and import the TSV files inside.")
        if file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise FeatshardError(f"{path} is UTF-16 text. Save it as UTF-8.")
        text = io.TextIOWrapper(file, "utf-8-sig", "surrogateescape")
        for number in count(1):
            if not (line := text.readline(LONGEST_LINE)):
                return
            if len(line) < LONGEST_LINE:
                yield number, line.encode(errors="surrogateescape").rstrip()
                continue
            while line and not line.endswith("\n"):
                line = text.readline(LONGEST_LINE)
            yield number, None


def _header(line: bytes, pass_over: PassOver) -> Columns | None:
    """None if the line is no header, and no columns if it does not name those that a row needs."""
    if len(line) > _LONGEST_HEADER:
        return None
    names = [_unquoted(cell).decode(errors="replace") for cell in line.split(b"\t")]
    roles = [role if role in (*_ARRAYS, *LAYOUTS["lxmert"][0]) else None for role in map(role_of, names)]
    if not {"id", "count", "features"} <= set(roles):
        return () if roles[0] == "id" else None
    for name in (name for name, role in zip(names, roles, strict=True) if name and not role):
        pass_over(f"the column {name}")
    return roles


def _decode(line: bytes, format: str | None, header: Columns | None, pass_over: PassOver) -> Features:
    values = line.split(b"\t")
    expected = [header] if header else [each for name in LAYOUTS if format in (name, None) for each in LAYOUTS[name]]
    for columns in (each for each in expected if len(each) == len(values)):
        return _features(columns, values, pass_over)
    counts = " or ".join(str(each) for each in sorted(map(len, expected)))
    owner = "the header" if header else format or "a row of features"
    raise RowError(f"it has {counted(len(values), 'tab-separated column')}, and {owner} has {counts}; {_cause(values)}")


def _cause(values: Sequence[bytes]) -> str:
    for name, layouts in LAYOUTS.items():
        for columns in (each for each in layouts if len(each) == len(values)):
            with suppress(RowError):
                _features(columns, values, lambda _: None)
                return f"its format is {name}"
    for mark, name in ((b";", "semicolons"), (b",", "commas"), (b"|", "bars"), (b" ", "spaces")):
        if len(values) == 1 and values[0].count(mark) >= len(LAYOUTS["bottom-up"][0]) - 1:
            return f"it has {name} instead of tabs"
    return "it is torn, runs into the next row, or is no row of features"


def _features(columns: Columns, values: Sequence[bytes], pass_over: PassOver) -> Features:
    cells = {column: _unquoted(value) for column, value in zip(columns, values, strict=True) if column}
    if "json" in cells:
        cells = _members(cells["json"], pass_over)
    if not (said := cells["count"].removesuffix(b".0")).isdigit() or len(said) > 9:
        raise RowError(f"its number of boxes is {quoted(said.decode(errors='replace'))}")
    if not (rows := int(said)):
        raise RowError("it has no boxes")
    data = {column: _bytes(column, cells[column]) for column in _ARRAYS if column in cells}
    features = _feature_rows(data.pop("features"), rows)
    arrays = {column: _numbers(column, each, rows) for column, each in data.items()}
    regions = as_regions(features, arrays.pop("boxes", None))
    size = as_size(cells["width"], cells["height"]) if {"width", "height"} <= cells.keys() else UNKNOWN_SIZE
    return Features(size, {"regions": regions | arrays})


def _members(cell: bytes, pass_over: PassOver) -> dict[str, bytes]:
    try:
        members = msgspec.json.decode(cell, type=dict[str, msgspec.Raw])
    except (ValueError, RecursionError):
        raise RowError("it is torn, or its second column is no JSON object") from None
    cells = {}
    for name, value in members.items():
        if (role := role_of(name)) in ("count", "features", "width", "height"):
            cells[role] = _unquoted(bytes(value)).replace(b"\\/", b"/")
        else:
            pass_over(f"the JSON member {name}")
    if not {"count", "features"} <= cells.keys():
        raise RowError(f"its JSON has {examples(members)}, not num_boxes and features")
    return cells


def _unquoted(cell: bytes) -> bytes:
    """The original scripts write b'…' around an array when Python 3 runs them."""
    cell = cell.strip(b' "')
    return cell[2:-1] if cell.startswith(b"b'") and cell.endswith(b"'") else cell


def _bytes(column: str, cell: bytes) -> bytes:
    try:
        return pybase64.b64decode(cell, validate=True)
    except ValueError:
        raise RowError(f"it is torn, or its {column} are not base64") from None


def _numbers(column: str, data: bytes, rows: int) -> NDArray[Any]:
    """The scripts write whichever type NumPy gave them, and the number of bytes shows which."""
    usual, shape = np.dtype(_ARRAYS[column]), (rows, 4) if column == "boxes" else (rows,)
    size, rest = divmod(len(data), math.prod(shape))
    if not rest and size in (4, 8):
        numbers = np.frombuffer(data, f"<{usual.kind}{size}").reshape(shape)
        if not (np.abs(numbers) > _LARGEST_COORDINATE).any():  # as twice the float32 numbers would be, read in pairs
            return numbers.astype(usual)
    raise RowError(f"it is torn: its {column} do not fit its count of {rows} boxes")


def _feature_rows(data: bytes, rows: int) -> NDArray[Any]:
    if not data or len(data) % (4 * rows):
        raise RowError(f"it is torn: its features do not fit its count of {rows} boxes")
    is_float64 = not len(data) % (8 * rows) and _looks_like_float64(data)
    return np.frombuffer(data, "<f8" if is_float64 else "<f4").reshape(rows, -1)


def _looks_like_float64(data: bytes) -> bool:
    """No column gives the width. Read as float32, the low halves of such numbers are all zero, or often vast."""
    low, high = np.abs(np.frombuffer(data, "<f4", min(len(data) // 4, 4096))).reshape(-1, 2).T
    present = np.count_nonzero(high)
    if present < 64 or not (high <= _LARGEST_FEATURE).all():
        return False
    return bool(not low.any() or np.count_nonzero(~(low <= _LARGEST_FEATURE)) > present / 8)
