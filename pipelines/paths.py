"""Paths as callers give them."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from featshard.extract.settings import MovedWeights
from featshard.store.backends.opening import local_path
from featshard.store.locks import exclusively

PathLike = str | os.PathLike[str]


def user_path(path: PathLike) -> Path:
    """A URL is refused. Give a store's location to the store as it is."""
    return local_path(path)


def user_paths(paths: PathLike | Sequence[PathLike]) -> list[Path]:
    return [user_path(each) for each in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


def moved_weights(detector: PathLike | None, backbone: PathLike | None) -> MovedWeights:
    return MovedWeights(*(None if path is None else user_path(path) for path in (detector, backbone)))


@contextmanager
def work_folder_beside(output: Path) -> Iterator[Path]:
    """Hidden, locked, and where a cluster's workers reach it too. It stays if the job does not finish."""
    work = output.with_name(f".{output.name}.partial")
    work.mkdir(parents=True, exist_ok=True)
    with exclusively(work / "lock", f"Another job is writing {output}."):
        yield work
        shutil.rmtree(work)
