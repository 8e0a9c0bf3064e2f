"""Finds weights, on the Hugging Face Hub or on disk, and identifies them by their digest."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from featshard.store.errors import FeatshardError

WEIGHTS_FILE_NAMES = ("model.safetensors", "pytorch_model.bin")


class WeightsError(FeatshardError):
    """Weights are missing or do not fit. No other model ever stands in for them."""


@dataclass(frozen=True)
class ModelFile:
    path: Path
    sha256: str
    repository: str | None = None

    @classmethod
    def at(cls, path: Path, repository: str | None = None) -> "ModelFile":
        return cls(path.absolute(), file_sha256(path), repository)

    def here(self) -> Path:
        """The same file on this machine, which may be a worker that has yet to download it."""
        path = self.path
        if not path.exists():
            if not self.repository:
                raise WeightsError(f"This worker cannot see {path}. Put it on a file system that all nodes share.")
            path = _download(self.repository, path.name)
        if file_sha256(path) != self.sha256:
            raise WeightsError(f"{path} differs from the file that the job began with.")
        return path

    def json(self) -> dict[str, Any]:
        try:
            content = json.loads(self.path.read_bytes())
        except ValueError as error:
            raise WeightsError(f"{self.path} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise WeightsError(f"{self.path} is not a model's configuration.")
        return content


@dataclass(frozen=True)
class ModelSource:
    """A Hub repository, or the folder that the user gave in its place through `option`."""

    repository: str
    folder: Path | None
    option: str

    def __str__(self) -> str:
        return str(self.folder.absolute()) if self.folder else self.repository

    def file(self, *names: str) -> ModelFile:
        """The first of these files that exists."""
        if self.folder:
            for name in names:
                if (self.folder / name).is_file():
                    return ModelFile.at(self.folder / name)
            problem = f"has no {' or '.join(names)}" if self.folder.is_dir() else "is not a folder"
            raise WeightsError(f"{self.option}: {self.folder} {problem}.")
        from huggingface_hub import try_to_load_from_cache

        for name in names:  # the cache first: no network, and the same weights as last time
            with suppress(ValueError):  # not a repository's name, which the download will say
                if isinstance(cached := try_to_load_from_cache(self.repository, name), str):
                    return ModelFile.at(Path(cached), self.repository)
        errors = []
        for name in names:
            try:
                return ModelFile.at(_download(self.repository, name), self.repository)
            except WeightsError as error:
                errors.append(error)
        raise self.unavailable(str(errors[0]))

    def unavailable(self, cause: str) -> WeightsError:
        return WeightsError(
            f"{cause}\nGive a local copy with {self.option}, or use other, smaller models with --preset compact."
        )


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _download(repository: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, name))
    except Exception as error:  # the Hub's, its HTTP client's and the system's errors share no base
        cause = str(error).strip().partition("\n")[0]
        raise WeightsError(f"Cannot download {name} of {repository}: {cause}") from error
