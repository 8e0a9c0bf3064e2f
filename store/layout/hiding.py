"""Takes the folders out of absolute paths, for what leaves this machine. `/home/me/weights` becomes `/…/weights`,
which is still absolute, so that it is never taken for the name of a model to download."""

import re
from typing import Any

HIDDEN = "/…/"
_KEYS_OF_PATHS = ("models", "spec", "folder", "path")
_AT_START = re.compile(r"\A(\w+:)?/(?!/)(?:.*/)?(?=.)", re.DOTALL)  # also after a prefix, such as `detectron2:`
_IN_SENTENCE = re.compile(r"""(?<![^\s'"(\[=:])/(?!/|…/)(?:[^/\n:,]*[^/\s]/)*(?=\S)""")


def hidden_path(path: str) -> str:
    return _AT_START.sub(rf"\1{HIDDEN}", path)


def hidden_in_text(text: str) -> str:
    return _IN_SENTENCE.sub(HIDDEN, text)


def hidden_in_json(value: Any, holds_paths: bool = False) -> Any:
    """A recipe stays as it is, since its digest is its version's id."""
    if isinstance(value, dict):
        return {
            key: each if key == "recipe" else hidden_in_json(each, holds_paths or key in _KEYS_OF_PATHS)
            for key, each in value.items()
        }
    if isinstance(value, list | tuple):
        return [hidden_in_json(each, holds_paths) for each in value]
    return hidden_path(value) if holds_paths and isinstance(value, str) else value
