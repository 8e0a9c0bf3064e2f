"""One worker in this process: nothing to start, but no shelter from a crash."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any

from featshard.pipelines.execution.tasks import Died, Finished, Job, Task, Worker


class LocalPool:
    size = 1

    def __init__(self, worker: Worker, thread: ThreadPoolExecutor) -> None:
        self._worker, self._thread = worker, thread
        self._running: tuple[Task[Any], Future[Finished]] | None = None

    @property
    def has_idle_worker(self) -> bool:
        return self._running is None

    def submit(self, task: Task[Any]) -> None:
        self._running = task, self._thread.submit(self._worker.run, task)

    def wait(self, seconds: float) -> list[tuple[Task[Any], Finished | Died]]:
        if self._running is None or not wait([self._running[1]], seconds).done:
            return []
        (task, future), self._running = self._running, None
        return [(task, future.result())]

    def kill(self, task: Task[Any], cause: str) -> None:
        """A thread cannot be killed."""


@contextmanager
def local_pool(job: Job) -> Iterator[LocalPool]:
    with ThreadPoolExecutor(1) as thread:
        yield LocalPool(job.worker(cores=None), thread)
