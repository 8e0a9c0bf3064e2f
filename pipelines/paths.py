"""Paths as callers give them."""

import os
from collections.abc import Sequence
from pathlib import Path

from featshard.extract.settings import MovedWeights

PathLike = str | os.PathLike[str]


def user_path(path: PathLike) -> Path:
    return Path(path).expanduser()


def user_paths(paths: PathLike | Sequence[PathLike]) -> list[Path]:
    return [user_path(each) for each in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


def moved_weights(detector: PathLike | None, backbone: PathLike | None) -> MovedWeights:
    return MovedWeights(*(None if path is None else user_path(path) for path in (detector, backbone)))
