"""Finds the records of a JSON or JSON Lines file by its shape."""

import json
import re
from collections.abc import Iterator
from typing import Any

from featshard.captioner.data.cells import IMAGE_FILE, FormatError, as_text
from featshard.captioner.data.columns import FILE_COLUMNS, Choice, Columns, check_choice, column_key, named_columns
from featshard.captioner.data.records import Record, RowReader, Texts, add_captions
from featshard.captioner.data.split_labels import SPLIT_OF_LABEL
from featshard.store.wording import examples, quoted

_JSON_LINES_START = re.compile(r"\s*+\{.*\}[ \t]*+\n\s*+\S")
_RECORD_KEYS = ("annotations", "images", "data")  # best first
_DEEPEST_WRAPPING = 4


def read_json(text: str, reader: RowReader) -> Iterator[Record]:
    if _JSON_LINES_START.match(text):
        for number, line in enumerate(text.split("\n"), 1):
            if line.strip():
                yield reader.of_object(_parse(line, number), f"line {number}")
    else:
        yield from _records(_parse(text), reader, "", 0)


def _parse(text: str, first_line: int = 1) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        where = f"line {first_line + error.lineno - 1}, column {error.colno}"
        raise FormatError(f"not valid JSON at {where}: {error.msg}.") from error
    except (ValueError, RecursionError) as error:
        raise FormatError(f"not valid JSON: {error}") from error


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(content := dict(pairs)) < len(pairs):
        for key, value in pairs:
            if content[key] is not value and content[key] != value:
                raise FormatError(f"one object has the key {quoted(key)} twice. Give it one list instead.")
    if "raw" in content:
        content.pop("tokens", None)  # Karpathy's millions of words would triple the memory
    return content


_DECODER = json.JSONDecoder(object_pairs_hook=_object)


def _records(content: Any, reader: RowReader, under: str, depth: int) -> Iterator[Record]:
    """`under` names the keys that led here, for messages."""
    if isinstance(content, list):
        yield from (reader.of_object(item, f"item {number}{under}") for number, item in enumerate(content, 1))
        return
    if not isinstance(content, dict) or depth > _DEEPEST_WRAPPING:
        raise FormatError(f"found no list or object of captions{under}.")
    nested = [key for key, value in content.items() if isinstance(value, dict) or _is_table(value)]
    if splits := [key for key in nested if key.casefold() in SPLIT_OF_LABEL]:
        _note_passed_over(splits, content, reader)
        for key in splits:
            for record in _records(content[key], reader, f" of {key!r}{under}", depth + 1):
                yield record._replace(split=record.split or key)
    elif _is_row(content, reader):
        yield from _of_row_or_columns(content, reader, under)
    elif keys := _keys_of_records(content, nested):
        _note_passed_over(keys, content, reader)
        has_lookup = "images" not in keys and _is_table(content.get("images"))
        names = _names_by_id(content["images"], reader) if has_lookup else {}
        for key in keys:
            for record in _records(content[key], reader, f" of {key!r}{under}", depth + 1):
                name = names.get(record.declared_id)
                yield Record([name], *record[1:]) if name else record
    else:
        for key, value in content.items():
            yield from _filed_under(key, value, reader)


def _is_table(value: object) -> bool:
    return isinstance(value, list) and (not value or isinstance(value[0], dict))


def _columns_of(value: object) -> Columns:
    """Those of a table's first row."""
    first = value[0] if isinstance(value, list) and value else None
    return named_columns(list(first) if isinstance(first, dict) else [], Choice())


def _is_row(content: dict[str, Any], reader: RowReader) -> bool:
    """Whether its keys are those of columns, and not the names of images or of tables."""
    keys = [key for key, value in content.items() if not (_is_table(value) and column_key(key) in _RECORD_KEYS)]
    return len(keys) == len(content) and named_columns(keys, reader.choice).image is not None


def _keys_of_records(content: dict[str, Any], nested: list[str]) -> list[str]:
    """Where the records are, beside keys such as `info` or `licenses`. None, if the keys are images' names."""
    usual = [key for wanted in _RECORD_KEYS for key in nested if key.casefold() == wanted]
    if usual and usual[0].casefold() == "annotations":
        return usual[:1]
    tables = [key for key in nested if not (key.isdecimal() or IMAGE_FILE.fullmatch(key))]
    with_images = [key for key in tables if _columns_of(content[key]).image is not None]
    captioned = [key for key in with_images if _columns_of(content[key]).captions]
    return [key for key in usual if key in captioned][:1] or captioned or usual[:1] or with_images


def _note_passed_over(read: list[str], content: dict[str, Any], reader: RowReader) -> None:
    if captioned := sorted(key for key in content.keys() - read if _columns_of(content[key]).captions):
        reader.notes.append(f"The lists under {examples(captioned)} were passed over.")


def _of_row_or_columns(content: dict[str, Any], reader: RowReader, under: str) -> Iterator[Record]:
    """pandas and Hugging Face write a table as one list, or one object by row number, for each column."""
    values = list(content.values())
    if all(isinstance(value, dict) and value.keys() == values[0].keys() for value in values):
        rows = [{key: column[number] for key, column in content.items()} for number in values[0]]
    elif all(isinstance(value, list) for value in values):
        if len(set(map(len, values))) > 1:
            raise FormatError(f"the lists under {examples(content)} are not equally long.")
        rows = [dict(zip(content, row, strict=True)) for row in zip(*values, strict=True)]
    else:
        rows = [content]
    return _records(rows, reader, under, 0)


def _names_by_id(images: Any, reader: RowReader) -> dict[str, str]:
    """COCO's format keeps the file names in a table of their own. The chosen image column may be one of its."""
    chosen = reader.choice.image_column
    wanted = FILE_COLUMNS if chosen is None else (column_key(chosen),)
    names: dict[str, str] = {}
    keys: dict[str, str] = {}
    for number, image in enumerate(images, 1):
        if not isinstance(image, dict):
            raise FormatError(f"item {number} of 'images' must be an object.")
        row = {keys.get(key) or keys.setdefault(key, column_key(key)): value for key, value in image.items()}
        image_id = as_text(row.get("id", row.get("imageid")))
        name = as_text(next((row[key] for key in wanted if key in row), None))
        if image_id and names.setdefault(image_id, name) != name:
            raise FormatError(f"two images have the id {image_id}: {examples([names[image_id], name])}.")
    if any(names.values()):
        reader.choice = reader.choice._replace(image_column=None)
    return names


def _filed_under(key: str, value: object, reader: RowReader) -> Iterator[Record]:
    if not key.strip():
        raise FormatError("a key names no image.")
    if isinstance(value, dict) or (isinstance(value, list) and value and _is_table(value)):
        for item in value if isinstance(value, list) else [value]:
            yield reader.of_object(item, quoted(key), key.strip())
        return
    check_choice(reader.choice)
    captions: Texts = []
    try:
        add_captions(value, captions)
    except FormatError as error:
        raise FormatError(
            f"found no table of captions, and {quoted(key)} is not an image's name with its captions."
        ) from error
    yield Record([key.strip()], captions, declared_id=key.strip())
