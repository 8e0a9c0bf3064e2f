"""Finds weights, on the Hugging Face Hub or on disk, and identifies them by their digest."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from xxhash import xxh3_128

from featshard.extract.cache import keep, recall, remembered
from featshard.extract.settings import REVISIONS
from featshard.store.errors import FeatshardError
from featshard.store.presence import exists, is_file, is_folder

WEIGHTS_FILE_NAMES = ("model.safetensors", "pytorch_model.bin")
SLOW_TO_HASH = 32 << 20  # bytes


class WeightsError(FeatshardError):
    """Weights are missing or do not fit. No other model ever stands in for them."""


@dataclass(frozen=True)
class ModelFile:
    path: Path
    sha256: str
    download: Callable[[], Path] | None = None

    @classmethod
    def at(cls, path: Path, download: Callable[[], Path] | None = None) -> "ModelFile":
        """A large file's digest is remembered, so that a job with nothing to do is quick."""
        if path.stat().st_size < SLOW_TO_HASH:
            return cls(path.absolute(), file_sha256(path), download)
        state = _state(path)
        return cls(path.absolute(), remembered(state, str, partial(_sha256_once, *state)), download)

    def here(self) -> Path:
        """The same file on this machine, which may be a worker that has yet to download it."""
        path = self.path
        if not exists(path):
            if not self.download:
                raise WeightsError(f"This worker cannot see {path}. Put it on a file system that all nodes share.")
            path = self.download()
        if not _has_digest(self.sha256, *_state(path)):
            raise WeightsError(f"{path} is damaged, or has changed since the job began.")
        return path

    def json(self) -> dict[str, Any]:
        try:
            content = json.loads(self.path.read_bytes())
        except ValueError as error:
            raise WeightsError(f"{self.path} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise WeightsError(f"{self.path} is not a model's configuration.")
        return content


class ModelSource:
    """A Hub repository at one revision, or the folder that the user gave in its place through `option`."""

    def __init__(self, repository: str, folder: str | None, option: str, revision: str | None = None) -> None:
        self.repository, self.folder, self.option = repository, Path(folder) if folder else None, option
        self.revision = None if folder else revision or REVISIONS.get(repository)

    def __str__(self) -> str:
        return str(self.folder or self.repository)

    def file(self, *names: str) -> ModelFile:
        """The first of these files that exists."""
        if self.folder:
            for name in names:
                if is_file(self.folder / name):
                    return ModelFile.at(self.folder / name)
            problem = f"has no {' or '.join(names)}" if is_folder(self.folder) else "is not a folder"
            raise WeightsError(f"{self.option}: {self.folder} {problem}.")
        path = self._on_the_hub(names)
        self.revision = path.parent.name  # the commit, so that all files come from one
        return ModelFile.at(path, partial(_download, self.repository, path.name, self.revision))

    def unavailable(self, cause: object) -> WeightsError:
        return WeightsError(f"{cause}\nGive a local copy with {self.option}, or choose other models with --preset.")

    def _on_the_hub(self, names: tuple[str, ...]) -> Path:
        from huggingface_hub import try_to_load_from_cache

        for name in names:  # the cache first: no network, and the same weights as last time
            with suppress(ValueError):  # not a repository's name, which the download will say
                if isinstance(cached := try_to_load_from_cache(self.repository, name, revision=self.revision), str):
                    return Path(cached)
        errors = []
        for name in names:
            try:
                return _download(self.repository, name, self.revision)
            except WeightsError as error:
                errors.append(error)
        raise self.unavailable(errors[0])


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _state(path: Path) -> tuple[Path, int, int, int]:
    status = path.stat()
    return path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns


@cache
def _sha256_once(path: Path, *state: int) -> str:
    return file_sha256(path)


@cache
def _has_digest(sha256: str, path: Path, size: int, *times: int) -> bool:
    """Once a large file has matched, a checksum that is many times faster is enough to notice damage."""
    if size < SLOW_TO_HASH:
        return _sha256_once(path, size, *times) == sha256
    with path.open("rb") as file:
        key, checksum = ("checksum", sha256), hashlib.file_digest(file, xxh3_128).hexdigest()
    if recall(key, str) != checksum:
        if _sha256_once(path, size, *times) != sha256:
            return False
        keep(key, checksum)
    return True


def _download(repository: str, name: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, name, revision=revision))
    except Exception as error:  # the Hub's, its HTTP client's and the system's errors share no base
        raise WeightsError(f"Cannot download {name} of {repository}: {first_line(error)}") from error
