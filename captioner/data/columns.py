"""Finds the columns of images and captions in a table or a JSON object: as chosen, by name, or by what they hold."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from featshard.captioner.data.cells import IMAGE_FILE, FormatError
from featshard.store.errors import FeatshardError
from featshard.store.wording import quoted

# Best first: a file name says more than an id.
FILE_COLUMNS = (
    *("image", "imagepath", "imagefile", "imagename", "imagefilename", "filename"),
    *("img", "imgpath", "imgname", "filepath", "file", "path", "photo", "picture"),
)
_ID_COLUMNS = ("imageid", "cocoid", "imgid")
_IMAGE_COLUMNS = (*FILE_COLUMNS, *_ID_COLUMNS, "id", "images", "imagepaths", "filenames", "imageurl", "url", "key")
_FOLDER_COLUMNS = ("filepath", "folder", "subfolder", "dir", "directory")
_FLAG_COLUMNS = ("isrejected", "isprecanned")

_PREDICTION = re.compile(r"(pred(icted|ictions?)?|generated|candidate|hyp(othesis)?)(captions?|text)?")
# Best first. Several columns of one rank are ambiguous, unless they are one name with numbers.
_CAPTION_RANKS = (
    re.compile(r"captions?\d*"),
    re.compile(r"text|comment|sentences?|description"),
    re.compile(r"caption(str|text)|(sentences)?raw|report|txt"),
    re.compile(
        r"(ref(erence)?|sentence|text|description)(s|strs|\d*)|caption(?!id|no|nr)[a-z]{2}|title|alt(text)?|prompt"
    ),
    _PREDICTION,
    re.compile(r"tokens"),
)
_WORDS_OF_A_SENTENCE = 3
_COLUMNS_SHOWN = 20


class MissingColumnError(FeatshardError):
    """The file lacks the column that was chosen with the parameter `option`."""

    def __init__(self, message: str, option: str = "") -> None:
        super().__init__(message)
        self.option = option


class Choice(NamedTuple):
    image_column: str | None = None
    caption_column: str | None = None
    of_results: bool = False  # a table of results may have the reference beside each prediction
    keeps_flagged: bool = False


class Columns(NamedTuple):
    image: int | None
    captions: tuple[int, ...]
    folder: int | None
    split: int | None
    declared_id: int | None
    flags: tuple[int, ...]  # true for a caption that is not to be used


def column_key(name: str) -> str:
    """`Image Name`, `image_name` and `imageName` are one column."""
    return "".join(filter(str.isalnum, name.casefold()))


def named_columns(names: Sequence[str], choice: Choice) -> Columns:
    """With no image or no captions where no name tells."""
    keys = [column_key(name) for name in names]
    image = _first(keys, _IMAGE_COLUMNS) if choice.image_column is None else _chosen(names, choice.image_column)
    if choice.image_column is None and image is not None:
        _check_single(keys, keys[image])
    _check_single(keys, "split")
    return Columns(
        image,
        _caption_columns(names, keys, choice),
        _first(keys, _FOLDER_COLUMNS) if image is not None and keys[image] not in _FOLDER_COLUMNS else None,
        _first(keys, ["split"]),
        _first(keys, _ID_COLUMNS),
        tuple(index for index, key in enumerate(keys) if key in _FLAG_COLUMNS and not choice.keeps_flagged),
    )


def completed(
    columns: Columns, names: Sequence[str], row: Sequence[object], choice: Choice, needs_image: bool
) -> Columns:
    """What the names left open goes to the only column with a file name, or the only one with a sentence."""
    check_choice(choice, image=columns.image is not None, caption=bool(columns.captions), names=names)
    texts = {index: cell for index, cell in enumerate(map(_first_item, row)) if isinstance(cell, str)}
    files = [index for index, text in texts.items() if IMAGE_FILE.fullmatch(text) and index not in columns.captions]
    if columns.image is None and needs_image:
        columns = columns._replace(image=_only(files, names, "image"))
    if not columns.captions:
        sentences = [index for index, text in texts.items() if len(text.split()) >= _WORDS_OF_A_SENTENCE]
        others = [index for index in sentences if index != columns.image and index not in files]
        columns = columns._replace(captions=(_only(others, names, "caption"),))
    return columns


def check_choice(choice: Choice, *, image: bool = False, caption: bool = False, names: Sequence[str] = ()) -> None:
    """`image` and `caption` say whether such a column was found among `names`."""
    for option, is_found in (("image_column", image), ("caption_column", caption)):
        if (chosen := getattr(choice, option)) is not None and not is_found:
            there = f"The columns are {_listed(names)}" if names else "The captions are not in columns"
            raise MissingColumnError(f"there is no column {quoted(chosen)}. {there}.", option)


def _caption_columns(names: Sequence[str], keys: list[str], choice: Choice) -> tuple[int, ...]:
    chosen = None if choice.caption_column is None else _chosen(names, choice.caption_column)
    has_prediction = choice.of_results and any(map(_PREDICTION.fullmatch, keys))
    if choice.caption_column is not None:
        is_usable = chosen is not None and (not has_prediction or _PREDICTION.fullmatch(keys[chosen]))
        return (chosen,) if chosen is not None and is_usable else ()
    for rank in [_PREDICTION] if has_prediction else _CAPTION_RANKS:
        if found := [index for index, key in enumerate(keys) if rank.fullmatch(key)]:
            if len({keys[index].rstrip("s0123456789") for index in found}) > 1:
                _only(found, names, "caption")
            for index in found:
                _check_single(keys, keys[index])
            return tuple(found)
    return ()


def _chosen(names: Sequence[str], name: str) -> int | None:
    if name in names:
        _check_single(list(names), name)
        return names.index(name)
    return _first(list(map(column_key, names)), [column_key(name)])


def _first(keys: list[str], wanted: Sequence[str]) -> int | None:
    return next((keys.index(key) for key in wanted if key in keys), None)


def _first_item(cell: object) -> object:
    return cell[0] if isinstance(cell, list) and cell else cell


def _only(candidates: Sequence[int], names: Sequence[str], kind: str) -> int:
    if len(candidates) == 1:
        return candidates[0]
    fitting = f"any of {_listed([names[index] for index in candidates])} could hold the {kind}s"
    fault = fitting if candidates else f"found no {kind}s among the columns {_listed(names)}"
    raise FormatError(f"{fault}. Name the right column with --{kind}-column.")


def _check_single(keys: list[str], key: str) -> None:
    if keys.count(key) > 1:
        raise FormatError(f"more than one column is called {key!r}. Rename or remove all but one.")


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(quoted, names[:_COLUMNS_SHOWN])) + ", …" * (len(names) > _COLUMNS_SHOWN)
