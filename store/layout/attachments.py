"""Edits a trained detector's safetensors file. It keeps its first digest, which is in its version's recipe."""

import hashlib
import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

from featshard.store.layout.hiding import hidden_in_json
from featshard.store.layout.locations import KEY, among
from featshard.store.layout.versions import group_name

ATTACHMENT = "concept-detector"
Folds = dict[bytes, int]  # by the content of each training image: the fold that did not see it


def without_paths(content: bytes) -> bytes | None:
    """None if its JSON `description` has none."""
    header, tensors = _opened(content)
    description = json.loads(header.get("__metadata__", {}).get("description", "{}"))
    if (hidden := hidden_in_json(description)) == description:
        return None
    header["__metadata__"]["description"] = json.dumps(hidden)
    return _closed(header, tensors, content)


def without_images(content: bytes, digests: NDArray[Any]) -> bytes | None:
    """With zeros in place of these among the digests of its training images. None if it has none of them."""
    header, tensors = _opened(content)
    start, end = header.get("learned_from", {}).get("data_offsets", (0, 0))
    learned_from = np.frombuffer(memoryview(tensors)[start:end], KEY)
    if not (found := among(learned_from, digests)).any():
        return None
    learned_from[found] = bytes(KEY.itemsize)
    return _closed(header, tensors, content)


def folds_of(content: bytes) -> Folds:
    header, tensors = _opened(content)
    digests, folds = (tensors[slice(*header[name]["data_offsets"])] for name in ("learned_from", "folds"))
    return dict(zip(np.frombuffer(digests, KEY).tolist(), folds, strict=True))


def with_folds(content: bytes, folds: Folds) -> bytes:
    """With exactly these training images."""
    if folds == folds_of(content):
        return content
    (header, tensors), joined = _opened(content), bytearray()
    new = {"learned_from": b"".join(folds), "folds": bytes(folds.values())}
    for name in sorted(header.keys() - {"__metadata__"}, key=lambda name: header[name]["data_offsets"]):
        start = len(joined)
        joined += new.get(name, tensors[slice(*header[name]["data_offsets"])])
        header[name] |= {"data_offsets": [start, len(joined)]} | ({"shape": [len(new[name])]} if name in new else {})
    return _closed(header, joined, content)


def for_set(content: bytes, feature_set: str | None) -> bytes:
    """For the same features under another set's name."""
    header, tensors = _opened(content)
    description = json.loads(header["__metadata__"]["description"])
    for kind, version in description["inputs"].items():
        version["group"] = group_name(feature_set, kind)
    header["__metadata__"]["description"] = json.dumps(description)
    return _closed(header, tensors, content)


def _opened(content: bytes) -> tuple[dict[str, Any], bytearray]:
    end = 8 + int.from_bytes(content[:8], "little")
    try:
        return dict(json.loads(content[8:end])), bytearray(content[end:])
    except (ValueError, TypeError):  # another kind of file
        return {}, bytearray()


def _closed(header: dict[str, Any], tensors: bytearray, original: bytes) -> bytes:
    header.setdefault("__metadata__", {}).setdefault("sha256", hashlib.sha256(original).hexdigest())
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text + tensors
