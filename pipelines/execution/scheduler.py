"""Feeds a pool of workers, one task each, and deals with the workers that die."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from featshard.pipelines.execution.tasks import Died, Pool, Task
from featshard.pipelines.reporting import Reporter
from featshard.store.errors import FeatshardError

# A crash costs each worker one task. The first are short, so that readers see results early.
FIRST_TASK_SECONDS = 4.0
LONGEST_TASK_SECONDS = 30.0
MOST_ITEMS = 2048
DEATHS_ALONE = 2
MOST_DEATHS_IN_A_ROW = 8  # for each worker, with no task finishing in between
STALLED_SECONDS = 900.0
POLL_SECONDS = 0.25


class Ledger[Item](Protocol):
    """The job's side: where items come from and where their outcomes go."""

    def items(self) -> Iterator[Item]: ...

    def remaining(self) -> int: ...

    def killed_a_worker_before(self, item: Item) -> bool: ...

    def record(self, items: list[Item], output: Any) -> None: ...

    def record_killer(self, item: Item, reason: str) -> None: ...


class _Suspect(NamedTuple):
    item: Any
    deaths: int
    known_killer: bool = False


@dataclass
class _Running:
    task: Task[Any]
    suspect: _Suspect | None
    finished: int = 0
    last_progress: float = field(default_factory=time.monotonic)


class Scheduler[Item]:
    """The items that a dead worker had in hand are tried again one at a time. One that kills workers
    when it is alone with them is given up."""

    def __init__(self, pool: Pool, ledger: Ledger[Item], scratch: Path, reporter: Reporter) -> None:
        self._pool, self._ledger, self._scratch, self._reporter = pool, ledger, scratch, reporter
        self._fresh = ledger.items()
        self._queue: deque[Item] = deque()
        self._suspects: deque[_Suspect] = deque()
        self._running: dict[Path, _Running] = {}
        self._tasks_finished = self._deaths_in_a_row = 0

    def run(self, on_progress: Callable[[int], None]) -> None:
        """`on_progress` gets the number of items that are finished but not yet recorded."""
        try:
            while self._running or self._has_work():
                self._submit()
                for task, outcome in self._pool.wait(POLL_SECONDS):
                    running = self._running.pop(task.state_file)
                    if isinstance(outcome, Died):
                        self._after_death(running, outcome.cause)
                    else:
                        self._queue.extendleft(reversed(task.items[outcome.taken :]))
                        self._ledger.record(list(task.items[: outcome.taken]), outcome.output)
                        self._tasks_finished += 1
                        self._deaths_in_a_row = 0
                    task.discard()
                on_progress(sum(map(self._watch, self._running.values())))
        finally:
            for running in self._running.values():
                running.task.discard()

    def _has_work(self, wanted: int = 1) -> bool:
        for item in islice(self._fresh, max(0, wanted - len(self._queue))):
            if self._ledger.killed_a_worker_before(item):
                self._suspects.append(_Suspect(item, DEATHS_ALONE - 1, known_killer=True))
            else:
                self._queue.append(item)
        return bool(self._queue or self._suspects)

    def _submit(self) -> None:
        while self._pool.has_idle_worker and self._has_work(share := self._share()):
            suspect = self._suspects.popleft() if self._suspects else None
            items = [suspect.item] if suspect else [self._queue.popleft() for _ in range(min(share, len(self._queue)))]
            doublings = min(self._tasks_finished // self._pool.size, 8)
            task = Task.create(items, min(FIRST_TASK_SECONDS * 2**doublings, LONGEST_TASK_SECONDS), self._scratch)
            self._running[task.state_file] = _Running(task, suspect)
            self._pool.submit(task)

    def _share(self) -> int:
        """An equal part of all unfinished work, so that the workers end together."""
        unfinished = self._ledger.remaining() - sum(running.finished for running in self._running.values())
        return max(1, min(MOST_ITEMS, math.ceil(unfinished / self._pool.size)))

    def _watch(self, running: _Running) -> int:
        finished = running.task.finished_count()
        if finished != running.finished:
            running.finished, running.last_progress = finished, time.monotonic()
        elif time.monotonic() - running.last_progress > STALLED_SECONDS:
            self._pool.kill(running.task, f"it made no progress for {STALLED_SECONDS:.0f} seconds")
        return finished

    def _after_death(self, running: _Running, cause: str) -> None:
        task, suspect = running.task, running.suspect
        if not (suspect and suspect.known_killer):
            self._deaths_in_a_row += 1
        if self._deaths_in_a_row > MOST_DEATHS_IN_A_ROW * self._pool.size:
            raise FeatshardError(f"Workers keep dying, whatever they are given. The last one: {cause}")
        self._reporter.message(f"A worker was lost: {cause}.")
        if suspect is None:
            in_hand = task.indexes_in_hand()
            self._suspects.extend(_Suspect(task.items[index], 0) for index in sorted(in_hand))
            self._queue.extend(item for index, item in enumerate(task.items) if index not in in_hand)
        elif suspect.deaths + 1 < DEATHS_ALONE:
            self._suspects.append(suspect._replace(deaths=suspect.deaths + 1))
        else:
            self._ledger.record_killer(suspect.item, f"it kills the worker that processes it: {cause}")
