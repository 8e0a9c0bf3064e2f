"""One worker in this process: nothing to start, but no shelter from a crash."""

from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from featshard.pipelines.execution.tasks import Died, Finished, Job, Task


class LocalPool:
    size = 1

    def __init__(self, job: Job) -> None:
        self._worker, self._thread = job.worker(cores=None), ThreadPoolExecutor(1)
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

    def close(self) -> None:
        self._thread.shutdown()
