"""Reads tables of text: CSV, TSV, and token files with a name and a caption on each line."""

import csv
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from featshard.captioner.data.cells import IMAGE_FILE, IMAGE_SUFFIX, FormatError
from featshard.captioner.data.columns import Choice, Columns, column_key, named_columns
from featshard.captioner.data.records import Record, RowReader, record
from featshard.store.wording import counted, quoted

_DELIMITERS = "\t,;|"
# Captions seldom hold these, so files that use them often do not quote anything.
_UNQUOTED_DELIMITERS = "\t|"
_MAX_LINES_ABOVE_HEADER = 100

_CAPTION_NUMBER = re.compile(r"(?:#[a-z]+)?#\d+$")
_SWALLOWED_ROW = re.compile(rf"{IMAGE_SUFFIX}(?:#\d+)?[{_DELIMITERS}]|\n\d+[\t;|]|\n\d+,\D", re.IGNORECASE)
_NUMBER_THEN_CAPTION = re.compile(r"(\d+)\s+(.+)")
_PROTECTED_FORMULAS = ("'=", "'+", "'-", "'@")


class _Layout(NamedTuple):
    delimiter: str
    header: list[str]  # the columns' numbers, if the file has no header
    first_row: int
    has_header: bool = True


def read_table(text: str, reader: RowReader) -> Iterator[Record]:
    lines = text.split("\n")
    layout = _find_layout(lines, reader.choice)
    keys = [column_key(name) for name in layout.header]
    number_column = keys.index("commentnumber") if "commentnumber" in keys else None
    columns = None
    for line, cells in _spaced_rows(lines, layout) if layout.delimiter == " " else _rows(lines, layout):
        if cells == layout.header:  # files joined end to end
            continue
        columns = columns or _columns(layout, cells, reader)
        if number_column is not None:
            _mend_missing_separator(cells, number_column, columns.captions[0])
        _check_row(line, cells, layout, columns)
        cells = [_unprotected(cell) for cell in cells] + [""] * (len(layout.header) - len(cells))
        image = columns.image or 0
        cells[image] = _CAPTION_NUMBER.sub("", cells[image])
        if not cells[image]:
            raise FormatError(f"line {line} names no image.")
        yield record(cells, columns, f"line {line}")


def _columns(layout: _Layout, cells: list[str], reader: RowReader) -> Columns:
    cells = [_CAPTION_NUMBER.sub("", cell) for cell in cells[: len(layout.header)]]
    if not layout.has_header:
        # Beside the image there must be only one text: a second may be the rest of a caption with a comma.
        image = next((index for index, cell in enumerate(cells) if IMAGE_FILE.fullmatch(cell)), 0)
        texts = [
            index for index, cell in enumerate(cells) if index != image and (len(cells) == 2 or not cell.isdecimal())
        ]
        if len(texts) != 1 and reader.choice.caption_column is None:
            raise FormatError(
                f"found no header, and its first row has {counted(len(cells), 'field')}. Put a caption that holds "
                f"{layout.delimiter!r} in quotes, or give the number of its column with --caption-column."
            )
        reader.choice = Choice(
            reader.choice.image_column or str(image + 1), reader.choice.caption_column or str(texts[0] + 1)
        )
    return reader.columns(tuple(layout.header), cells)


def _find_layout(lines: Sequence[str], choice: Choice) -> _Layout:
    """The first header with known names; or else the first row with an image, under a header if it has one."""
    top = [(index, line) for index, line in enumerate(lines[:_MAX_LINES_ABOVE_HEADER]) if line.strip()]
    above: dict[str, _Layout] = {}
    by_shape = partly_named = None
    for index, line in top:
        for delimiter in _DELIMITERS:
            cells = _header_cells(line, delimiter)
            if len(cells) < 2:
                continue
            if any(map(_names_image, cells)):
                numbered = _Layout(delimiter, [str(number + 1) for number in range(len(cells))], index, False)
                by_shape = by_shape or above.get(delimiter, numbered)
                if _names_image(cells[0]):
                    return by_shape
                break
            above[delimiter] = _Layout(delimiter, cells, index + 1)
            found = [named_columns(cells, each) for each in dict.fromkeys([choice, choice._replace(image_column=None)])]
            if any(columns.image is not None and columns.captions for columns in found):
                return above[delimiter]
            if any(columns.image is not None or columns.captions for columns in found):
                partly_named = partly_named or above[delimiter]
        else:
            if not partly_named and len(words := line.split()) > 1 and _names_image(words[0]):
                return _Layout(" ", ["1", "2"], index, False)
    if layout := by_shape or partly_named:
        return layout
    raise FormatError(
        "found no header with the columns 'image' and 'caption' (separated by commas, semicolons, tabs or |). "
        f"The file begins {quoted(top[0][1] if top else '')}. "
        "Name other columns with --image-column and --caption-column."
    )


def _names_image(cell: str) -> bool:
    name = _CAPTION_NUMBER.sub("", cell)
    return bool(IMAGE_FILE.fullmatch(name)) or (name != cell and name[-1:].strip() != "")


def _spaced_rows(lines: Sequence[str], layout: _Layout) -> Iterator[tuple[int, list[str]]]:
    for number, line in enumerate(lines[layout.first_row :], layout.first_row + 1):
        if cells := line.strip().split(maxsplit=1):
            if not _names_image(cells[0]):
                raise FormatError(f"line {number} does not begin with an image's name: {quoted(line)}.")
            yield number, [*cells, ""][:2]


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


def _check_row(line: int, cells: list[str], layout: _Layout, columns: Columns) -> None:
    too_many = len(cells) > len(layout.header)
    if too_many or len(cells) <= max(columns.image or 0, columns.captions[0]):
        advice = f"Put a caption that holds {layout.delimiter!r} in quotes" if too_many else "Complete or remove it"
        raise FormatError(
            f"line {line} has {counted(len(cells), 'field')} instead of {len(layout.header)}: "
            f"{quoted(layout.delimiter.join(cells))}. {advice}."
        )


def _unprotected(cell: str) -> str:
    """Without the apostrophe that keeps a spreadsheet from running the cell as a formula."""
    return cell[1:] if cell.startswith(_PROTECTED_FORMULAS) else cell
