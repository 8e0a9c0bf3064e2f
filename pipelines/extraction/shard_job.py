"""What an extraction worker is told, and what it answers. The driver needs no torch for either."""

import os
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from featshard.compute.resources import Device, Precision
from featshard.extract.recipe import Recipe
from featshard.pipelines.execution.tasks import Worker
from featshard.pipelines.extraction.planning import Size
from featshard.pipelines.extraction.scanning import printable
from featshard.store.errors import FeatshardError
from featshard.store.layout.shards import SealedShard


class ShardOutput(NamedTuple):
    shards: list[SealedShard]
    outcomes: list[Size | str]  # for each item: the image's size, or why it failed


@dataclass(frozen=True)
class ShardJob:
    recipe: Recipe
    device: Device
    precision: Precision
    scratch: Path
    samples: list[list[str]]  # a few files of each source

    def __post_init__(self) -> None:
        for producer in self.recipe.steps(self.recipe.versions):
            producer.before_loading()

    def worker(self, cores: int | None) -> Worker:
        self._check_access()
        from featshard.pipelines.extraction.shard_worker import ShardWorker

        return ShardWorker(self, cores)

    def _check_access(self) -> None:
        problems = [
            f"read {printable(paths[0])}"
            for paths in self.samples
            if not any(os.access(path, os.R_OK) for path in paths)
        ]
        if not os.access(self.scratch, os.W_OK):
            problems.append(f"write to the store {self.scratch.parents[1]}")
        if problems:
            raise FeatshardError(
                f"The worker on {socket.gethostname()} cannot {' or '.join(problems)}. Every node needs the images "
                "and the store at the same paths as this one, on a shared file system."
            )
