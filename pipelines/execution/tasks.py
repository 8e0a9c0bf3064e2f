"""What a job, its workers and the scheduler say to each other."""

import os
import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from featshard.store.presence import exists

_WAITING, _STARTED, _FINISHED = b"\0", b"\1", b"\2"


@dataclass(frozen=True)
class Task[Item]:
    """Items for one worker, which takes them in order until its `seconds` are up.

    It notes each item's state in a file. That file feeds the progress bar and outlives the worker, so
    it also tells which items a dead worker had in hand. Removing it asks the worker to stop.
    """

    items: Sequence[Item]
    seconds: float
    state_file: Path

    @classmethod
    def create(cls, items: Sequence[Item], seconds: float, scratch: Path) -> "Task[Item]":
        state_file = scratch / f"{secrets.token_hex(8)}.state"
        state_file.write_bytes(_WAITING * len(items))
        return cls(items, seconds, state_file)

    def indexes_in_time(self) -> Iterator[int]:
        """For the worker: the items to take, and always at least one."""
        deadline = time.monotonic() + self.seconds
        for index in range(len(self.items)):
            if not exists(self.state_file) or (index and time.monotonic() > deadline):
                return
            yield index

    def start(self, index: int) -> None:
        self._note(index, _STARTED)

    def finish(self, index: int) -> None:
        self._note(index, _FINISHED)

    def finished_count(self) -> int:
        return self.state_file.read_bytes().count(_FINISHED)

    def indexes_in_hand(self) -> set[int]:
        return {index for index, state in enumerate(self.state_file.read_bytes()) if state == _STARTED[0]}

    def discard(self) -> None:
        self.state_file.unlink(missing_ok=True)

    def _note(self, index: int, state: bytes) -> None:
        # Opened each time, because a network file system shows a write to others when the file is closed.
        with self.state_file.open("r+b", buffering=0) as file:
            os.pwrite(file.fileno(), state, index)


class Finished(NamedTuple):
    taken: int  # how many of the task's first items the worker dealt with
    output: Any


class Died(NamedTuple):
    cause: str


class Worker(Protocol):
    def prepare(self) -> None:
        """Load the models now, instead of when they are first needed."""

    def run(self, task: Task[Any]) -> Finished: ...


class Job(Protocol):
    """Small and picklable: it travels to each worker's process."""

    def worker(self, cores: int | None) -> Worker:
        """A worker that keeps to `cores`, or uses the whole machine."""


class Pool(Protocol):
    size: int

    @property
    def has_idle_worker(self) -> bool: ...

    def submit(self, task: Task[Any]) -> None: ...

    def wait(self, seconds: float) -> list[tuple[Task[Any], Finished | Died]]: ...

    def kill(self, task: Task[Any], cause: str) -> None:
        """End the worker that has this task, if the pool can. `wait` then reports it dead."""
