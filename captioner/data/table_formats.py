"""CSV, TSV, the Kaggle files and Flickr's token files."""

import csv
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from featshard.captioner.data.records import Columns, FormatError, Record, column_key, find_columns
from featshard.store.wording import counted, quoted

_DELIMITERS = "\t,;|"
# Captions seldom hold these, so files that use them often do not quote anything.
_UNQUOTED_DELIMITERS = "\t|"
_MAX_LINES_ABOVE_HEADER = 100

_IMAGE_NAME = r"(?:\.(?:jpe?g|png|webp|gif|bmp|tiff?|avif|hei[cf])(?:\.\d+)?)"
_FIRST_CELL_OF_DATA = re.compile(rf".*(?:{_IMAGE_NAME}(?:#\d+)?|\S#\d+)", re.IGNORECASE)
_SWALLOWED_ROW = re.compile(rf"{_IMAGE_NAME}(?:#\d+)?[{_DELIMITERS}]|\n\d+[\t;|]|\n\d+,\D", re.IGNORECASE)
_CAPTION_NUMBER = re.compile(r"#\d+$")
_NUMBER_THEN_CAPTION = re.compile(r"(\d+)\s+(.+)")
_PROTECTED_FORMULAS = ("'=", "'+", "'-", "'@")


class _Layout(NamedTuple):
    delimiter: str
    header: list[str]
    columns: Columns
    first_row: int


def read_table(text: str) -> Iterator[Record]:
    lines = text.split("\n")
    layout = _find_layout(lines)
    columns = layout.columns
    keys = [column_key(name) for name in layout.header]
    number_column = keys.index("commentnumber") if "commentnumber" in keys else None
    for line, cells in _rows(lines, layout):
        if cells == layout.header:  # files joined end to end
            continue
        if number_column is not None:
            _mend_missing_separator(cells, number_column, columns.captions[0])
        _check_row(line, cells, layout)
        cells += [""] * (len(layout.header) - len(cells))
        image = _CAPTION_NUMBER.sub("", _unprotected(cells[columns.image]))
        if not image:
            raise FormatError(f"line {line} names no image.")
        captions = [_unprotected(cells[index]) for index in columns.captions]
        if len(captions) > 1:  # one column for each caption: an image may have fewer than the others
            captions = [caption for caption in captions if caption] or [""]
        yield columns.record(cells, image, captions)


def _find_layout(lines: Sequence[str]) -> _Layout:
    """The first header row; or, with no header, the first row of an image and a caption."""
    top = [(index, line) for index, line in enumerate(lines[:_MAX_LINES_ABOVE_HEADER]) if line.strip()]
    only_titles_above = dict.fromkeys(_DELIMITERS, True)
    for index, line in top:
        for delimiter in _DELIMITERS:
            cells = _header_cells(line, delimiter)
            if len(cells) < 2:
                continue
            if _FIRST_CELL_OF_DATA.fullmatch(cells[0]):
                if len(cells) == 2 and only_titles_above[delimiter]:
                    return _Layout(delimiter, ["image", "caption"], Columns(0, (1,)), index)
                raise _no_header(top[0][1])
            if columns := find_columns(cells):
                return _Layout(delimiter, cells, columns, index + 1)
            only_titles_above[delimiter] = False
    raise _no_header(top[0][1] if top else "")


def _no_header(first_line: str) -> FormatError:
    return FormatError(
        "found no header with the columns 'image' and 'caption' (separated by commas, semicolons, tabs "
        f"or |). The file begins {quoted(first_line)}."
    )


def _header_cells(line: str, delimiter: str) -> list[str]:
    try:
        cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error:
        return []
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _rows(lines: Sequence[str], layout: _Layout) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with the number of its first line."""
    position = layout.first_row
    while position < len(lines):
        start = position
        remaining = (lines[index] + "\n" for index in range(start, len(lines)))
        # Flickr30k writes "| " before captions, and a quote after that space is part of the caption.
        reader = csv.reader(
            remaining, delimiter=layout.delimiter, skipinitialspace=layout.delimiter != "|", strict=True
        )
        try:
            for cells in reader:
                if any(_SWALLOWED_ROW.search(cell) for cell in cells if "\n" in cell):
                    raise csv.Error("its quotes take in the next rows")
                yield from _filled(position, cells, layout)
                position = start + reader.line_num
        except csv.Error as error:
            if layout.delimiter not in _UNQUOTED_DELIMITERS:
                raise FormatError(
                    f"line {position + 1} is not valid CSV ({error}): {quoted(lines[position])}. "
                    'Put the whole caption in quotes, and write a quote inside it as "".'
                ) from error
            yield from _filled(position, lines[position].split(layout.delimiter), layout)
            position += 1


def _filled(position: int, cells: list[str], layout: _Layout) -> Iterator[tuple[int, list[str]]]:
    cells = [cell.strip() for cell in cells]
    if any(cells):
        width = len(layout.header)
        yield position + 1, cells if any(cells[width:]) else cells[:width]


def _mend_missing_separator(cells: list[str], number_column: int, caption_column: int) -> None:
    """One row of Kaggle's Flickr30k has no separator between the caption's number and its text."""
    match = number_column < len(cells) and _NUMBER_THEN_CAPTION.fullmatch(cells[number_column])
    if match:
        cells += [""] * (caption_column + 1 - len(cells))
        cells[caption_column] = cells[caption_column] or match[2]


def _check_row(line: int, cells: list[str], layout: _Layout) -> None:
    too_many = len(cells) > len(layout.header)
    if too_many or len(cells) <= max(layout.columns.image, layout.columns.captions[0]):
        advice = f"Put a caption that holds {layout.delimiter!r} in quotes" if too_many else "Complete or remove it"
        raise FormatError(
            f"line {line} has {counted(len(cells), 'field')} instead of {len(layout.header)}: "
            f"{quoted(layout.delimiter.join(cells))}. {advice}."
        )


def _unprotected(cell: str) -> str:
    """Without the apostrophe that keeps a spreadsheet from running the cell as a formula."""
    return cell[1:] if cell.startswith(_PROTECTED_FORMULAS) else cell
