"""What one cell of a table, or one value of a JSON object, holds."""

import ast
import json
import re
import warnings
from contextlib import suppress

IMAGE_SUFFIX = r"\.(?:jpe?g|png|webp|gif|bmp|tiff?|avif|hei[cf]|jp2|p[bgpn]m)(?:\.\d+)?"
IMAGE_FILE = re.compile(rf"[^\t;|]*{IMAGE_SUFFIX}", re.IGNORECASE)

_STRING = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")
_LIST_START = re.compile(r"""\[\s*[\[\]{'"]|\((?=['"].*['"],\s*['")])""")
_FLAT_LIST = re.compile(rf"\[(?:\s*+(?:{_STRING.pattern})\s*+,?)++\s*\]")
_BETWEEN_ITEMS = re.compile(r"""['"],\s*['"]""")
_JSON = json.JSONDecoder(strict=False)  # a line break may have been typed into the cell


class FormatError(Exception):
    """A fault in a file's content. The caller adds the file's name."""


def is_missing(value: object) -> bool:
    return value is None or value != value  # pandas writes NaN


def as_text(value: object) -> str:
    """A name or an id. Tables of numbers often turn 139 into 139.0."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "" if is_missing(value) else str(value).strip()


def is_true(value: object) -> bool:
    return as_text(value).casefold() in ("true", "1", "1.0", "yes")


def unpacked(text: str) -> object:
    """The list that JSON, Python or NumPy would write as this text, or else the text."""
    bare = text.strip()
    if not _LIST_START.match(bare):
        return text
    # Python would join the items of NumPy's list, which has no commas.
    source = f"[{','.join(_STRING.findall(bare))}]" if _FLAT_LIST.fullmatch(bare) else bare
    for parse in (_JSON.decode, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about backslashes
            if isinstance(value := parse(source), list | tuple):
                return list(value)
    if bare.startswith("[") and _BETWEEN_ITEMS.search(bare):
        raise FormatError("a list in it is cut short, or its quotes do not pair up")
    return text
