"""Karpathy's JSON, COCO's caption JSON, and lists or lines of objects with an image and a caption."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, TypeVar

import msgspec

from featshard.captioner.data.records import FormatError, Record, as_text, find_columns
from featshard.store.wording import examples

Shape = TypeVar("Shape")

_JSON_LINES_START = re.compile(r"\s*+\{.*\}[ \t]*+\n\s*+\S")


# Typed shapes let the parser skip what is not needed, such as Karpathy's millions of tokens.
class _Sentence(msgspec.Struct, gc=False):
    raw: str


class _KarpathyImage(msgspec.Struct, gc=False):
    filename: str
    split: str
    sentences: list[_Sentence]
    filepath: str = ""
    cocoid: int | None = None
    imgid: int | None = None


class _Karpathy(msgspec.Struct):
    images: list[_KarpathyImage]


class _CocoImage(msgspec.Struct, gc=False):
    id: int | str
    file_name: str = ""


class _CocoAnnotation(msgspec.Struct, gc=False):
    image_id: int | str
    caption: str


class _Coco(msgspec.Struct):
    annotations: list[_CocoAnnotation]
    images: list[_CocoImage] = []


def read_json(text: str) -> Iterator[Record]:
    if _JSON_LINES_START.match(text):
        for number, line in enumerate(text.split("\n"), 1):
            if line.strip():
                yield _record(_parse(line, number), f"line {number}")
    elif text.lstrip().startswith("["):
        for number, item in enumerate(_parse(text), 1):
            yield _record(item, f"item {number}")
    else:
        keys = set(_decode(text, dict[str, msgspec.Raw], "not a valid JSON object"))
        if "annotations" in keys:
            yield from _coco_records(_decode(text, _Coco, "not COCO's caption format"))
        elif "images" in keys:
            fault = "neither COCO's caption format (it has no 'annotations') nor Karpathy's"
            yield from map(_karpathy_record, _decode(text, _Karpathy, fault).images)
        else:
            yield _record(_parse(text), "the object")


def _parse(text: str, first_line: int = 1) -> Any:
    """Unlike msgspec, this takes the NaN that Python writes for a missing score."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        where = f"line {first_line + error.lineno - 1}, column {error.colno}"
        raise FormatError(f"not valid JSON at {where}: {error.msg}.") from error
    except (ValueError, RecursionError) as error:
        raise FormatError(f"not valid JSON: {error}") from error


def _decode(text: str, shape: type[Shape], fault: str) -> Shape:
    try:
        return msgspec.json.decode(text, type=shape, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise FormatError(f"{fault}: {error}") from error


def _karpathy_record(image: _KarpathyImage) -> Record:
    name = f"{image.filepath}/{image.filename}" if image.filepath else image.filename
    declared_id = image.imgid if image.cocoid is None else image.cocoid
    return Record(name, [sentence.raw for sentence in image.sentences], image.split.strip(), as_text(declared_id))


def _coco_records(coco: _Coco) -> Iterator[Record]:
    names: dict[str, str] = {}
    for image in coco.images:
        if names.setdefault(str(image.id), image.file_name) != image.file_name:
            both = examples([names[str(image.id)], image.file_name])
            raise FormatError(f"two images have the id {image.id!r}: {both}.")
    for annotation in coco.annotations:
        image_id = str(annotation.image_id)
        yield Record(names.get(image_id) or image_id, [annotation.caption], declared_id=image_id)


_columns_of_keys = lru_cache(maxsize=64)(find_columns)


def _record(item: object, where: str) -> Record:
    if not isinstance(item, dict):
        raise FormatError(f"{where} must be an object with the keys 'image' and 'caption'.")
    columns = _columns_of_keys(tuple(item))
    if columns is None:
        raise FormatError(f"{where} needs the keys 'image' and 'caption', and has {examples(item)}.")
    values = list(item.values())
    image = values[columns.image]
    if type(image) not in (str, int, float) or not as_text(image):
        raise FormatError(f"{where}: the image must be a name or a number.")
    captions = []
    for value in (values[index] for index in columns.captions):
        for caption in (value or [""]) if isinstance(value, list) else [value]:
            if not isinstance(caption, str | None):
                raise FormatError(f"{where}: a caption must be text or a list of texts.")
            captions.append(caption or "")
    return columns.record(values, as_text(image), captions)
