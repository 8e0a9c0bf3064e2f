"""What a run's folder holds. Needs no torch."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from featshard.captioner import run_folder
from featshard.store.errors import FeatshardError
from featshard.store.layout.versions import Version
from featshard.store.presence import exists, is_file


class Validation(msgspec.Struct, frozen=True):
    stage: str
    epoch: int
    cider: float
    bleu_4: float


@dataclass(frozen=True)
class RunSummary:
    path: str
    format: int
    model: dict[str, Any]
    schedule: dict[str, Any]
    seed: int
    origin: run_folder.Origin | None  # the run that it was fine-tuned from
    words: int
    images: dict[str, int]  # by split
    epochs: dict[str, int]  # that have ended, by stage
    best: Validation | None
    weights_bytes: int | None  # None until the first epoch has ended
    features: dict[str, Version]  # by the id of each version that it reads, without the names of labels


def is_run(folder: Path) -> bool:
    return is_file(folder / run_folder.DESCRIPTION)


def summarise_run(folder: Path) -> RunSummary:
    description, stored = run_folder.read_description(folder)
    run, history = run_folder.Run(folder.absolute(), description), _history(folder / run_folder.METRICS)
    weights, splits = folder / run_folder.WEIGHTS, run.splits() if exists(folder / run_folder.SPLITS) else {}
    return RunSummary(
        path=str(run.folder),
        format=description.format,
        model=stored["model"],
        schedule=stored["schedule"],
        seed=description.seed,
        origin=description.origin,
        words=len(description.words),
        images={split: len(images) for split, images in splits.items()},
        epochs=dict(Counter(each.stage for each in history)),
        best=max(reversed(history), key=lambda each: each.cider, default=None),
        weights_bytes=weights.stat().st_size if exists(weights) else None,
        features={each.id: msgspec.structs.replace(each, names={}) for each in description.features.values()},
    )


def _history(path: Path) -> list[Validation]:
    try:
        return msgspec.json.Decoder(Validation).decode_lines(path.read_bytes() if exists(path) else b"")
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise FeatshardError(f"{path} is damaged: {error}.") from None
