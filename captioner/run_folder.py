"""A run's folder: everything needed to caption with it or to go on training it, as JSON and safetensors."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from featshard.captioner.config import FamilyConfig, Inputs, Schedule, Size
from featshard.captioner.data.vocabulary import Vocabulary
from featshard.captioner.models.registry import MODELS, family_of
from featshard.store.errors import FeatshardError
from featshard.store.layout.versions import Version
from featshard.store.presence import exists, is_file

FORMAT = 1
DESCRIPTION = "run.json"
SPLITS = "splits.json"
TRAINED_ON = "trained-on.json"
WEIGHTS = "weights.safetensors"
XE_WEIGHTS = "xe-weights.safetensors"
INITIAL_WEIGHTS = "initial-weights.safetensors"
CHECKPOINT = "checkpoint.safetensors"
METRICS = "metrics.jsonl"
CURVES = "curves.png"
EVENTS = "tensorboard"
CONCEPT_DETECTOR = "concept-detector.safetensors"


class Origin(msgspec.Struct, frozen=True):
    """The run that a fine-tuned one started from."""

    folder: str
    sha256: str  # of its weights at the time


class Extension(msgspec.Struct, frozen=True):
    """The last time that a finished stage was given more epochs."""

    stage: str
    after: int  # epochs of either stage


class RunDescription(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    model: FamilyConfig
    schedule: Schedule
    seed: int
    data_sha256: str  # of the images' contents, their splits and their captions
    inputs: Inputs
    words: list[str]
    features: dict[str, Version]  # the version of each kind of group that the model reads
    size: Size | None = None
    min_count: int | None = None
    origin: Origin | None = None
    extension: Extension | None = None


@dataclass(frozen=True)
class Run:
    folder: Path
    description: RunDescription

    @classmethod
    def open(cls, folder: Path) -> "Run":
        path = folder / DESCRIPTION
        if not is_file(path):
            raise FeatshardError(f"{folder} is not a run: it has no {DESCRIPTION}. `featshard train` makes one.")
        with _reading(path) as stored:
            description = _described(folder, stored)
            if (name := description.model.name) not in MODELS:
                raise FeatshardError(f"{folder} holds the model {name!r}, which this featshard lacks. Upgrade it.")
            model = msgspec.convert(stored["model"], family_of(name))
        return cls(folder.absolute(), msgspec.structs.replace(description, model=model))

    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.description.words)

    def splits(self) -> Mapping[str, list[str]]:
        with _reading(self.folder / SPLITS) as stored:
            return msgspec.convert(stored, dict[str, list[str]])

    def trained_on(self) -> set[bytes] | None:
        """The content digests of its training images, and of those of the runs that it started from."""
        if not exists(path := self.folder / TRAINED_ON):
            return None
        with _reading(path) as stored:
            return msgspec.convert(stored.get("contents"), set[bytes])

    def weights(self) -> Path:
        """The best so far, by validation CIDEr."""
        if not exists(path := self.folder / WEIGHTS):
            raise FeatshardError(f"{self.folder} has no {WEIGHTS} yet: its training has not finished an epoch.")
        return path


def read_description(folder: Path) -> tuple[RunDescription, dict[str, Any]]:
    """Without the model's family, which imports torch. Its own settings are in the JSON, which comes second."""
    with _reading(folder / DESCRIPTION) as stored:
        return _described(folder, stored), stored


def _described(folder: Path, stored: dict[str, Any]) -> RunDescription:
    if (found := stored.get("format")) != FORMAT:
        raise FeatshardError(f"{folder} has format {found}, and this featshard reads {FORMAT}. Upgrade it.")
    return msgspec.convert(stored, RunDescription)


@contextmanager
def _reading(path: Path) -> Iterator[dict[str, Any]]:
    try:
        yield msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise FeatshardError(f"{path} is damaged: {error}.") from None
