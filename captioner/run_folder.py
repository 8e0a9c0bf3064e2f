"""A run's folder: everything needed to caption with it or to go on training it, as JSON and safetensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec

from featshard.captioner.config import Inputs, ModelConfig, Schedule
from featshard.captioner.data.vocabulary import Vocabulary
from featshard.store.errors import FeatshardError
from featshard.store.layout.versions import Version

T = TypeVar("T")
FORMAT = 1
DESCRIPTION = "run.json"
SPLITS = "splits.json"
WEIGHTS = "weights.safetensors"
XE_WEIGHTS = "xe-weights.safetensors"
CHECKPOINT = "checkpoint.safetensors"
METRICS = "metrics.jsonl"
CURVES = "curves.png"
CONCEPT_DETECTOR = "concept-detector.safetensors"


class RunDescription(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    model: ModelConfig
    schedule: Schedule
    seed: int
    data_sha256: str  # of the images' contents, their splits and their captions
    inputs: Inputs
    words: list[str]
    features: dict[str, Version]  # the version of each group that the model reads


class _FormatOnly(msgspec.Struct):
    format: int


@dataclass(frozen=True)
class Run:
    folder: Path
    description: RunDescription

    @classmethod
    def open(cls, folder: Path) -> "Run":
        path = folder / DESCRIPTION
        if not path.is_file():
            raise FeatshardError(f"{folder} is not a run: it has no {DESCRIPTION}. `featshard train` makes one.")
        if (found := _read_json(path, _FormatOnly).format) != FORMAT:
            raise FeatshardError(f"{folder} has format {found}, and this featshard reads {FORMAT}. Upgrade it.")
        return cls(folder.absolute(), _read_json(path, RunDescription))

    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.description.words)

    def splits(self) -> Mapping[str, list[str]]:
        return _read_json(self.folder / SPLITS, dict[str, list[str]])

    def weights(self) -> Path:
        """The best so far, by validation CIDEr."""
        if not (path := self.folder / WEIGHTS).exists():
            raise FeatshardError(f"{self.folder} has no {WEIGHTS} yet: its training has not finished an epoch.")
        return path


def _read_json(path: Path, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise FeatshardError(f"{path} is damaged: {error}.") from None
