"""Keeps what is slow to find out about a model, in the Hugging Face cache. It is always safe to delete."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import msgspec

from featshard.store.files import write_atomically


def cache_folder(topic: str) -> Path:
    from huggingface_hub.constants import HF_ASSETS_CACHE

    return Path(HF_ASSETS_CACHE, "featshard", topic)


def recall[T](key: object, kind: type[T]) -> T | None:
    try:
        return msgspec.msgpack.decode(_path(key).read_bytes(), type=kind)
    except (OSError, msgspec.DecodeError):
        return None


def keep(key: object, value: object) -> None:
    with suppress(OSError):  # a cache that is read-only only costs time
        (path := _path(key)).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, msgspec.msgpack.encode(value))


def remembered[T](key: object, kind: type[T], find: Callable[[], T], library: str | None = None) -> T:
    """`key` holds all that the answer depends on, besides the release of `library`."""
    key = key, library and version(library)
    if (value := recall(key, kind)) is None:
        keep(key, value := find())
    return value


def _path(key: object) -> Path:
    return cache_folder("remembered") / hashlib.sha256(ascii(key).encode()).hexdigest()[:32]
