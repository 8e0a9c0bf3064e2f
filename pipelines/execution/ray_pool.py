"""Workers as Ray actors. Import it only inside a `ray_session`."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayActorError, RayTaskError

from featshard.compute.resources import Device, Resources
from featshard.pipelines.execution.placement import Placement, place_workers
from featshard.pipelines.execution.tasks import Died, Finished, Job, Task
from featshard.store.errors import FeatshardError

FAILED_STARTS_PER_WORKER = 3
NO_WORKER_SECONDS = 900.0


class WorkerProcess:
    def start(self, job: Job, cores: int, device: Device) -> str | None:
        """Says where it computes, if there is a GPU."""
        show_gpus(granted_gpus())
        from featshard.compute.gpu import describe_choice

        self._worker = job.worker(cores)
        self._worker.prepare()
        return describe_choice(device)

    def run(self, task: Task[Any]) -> Finished:
        return self._worker.run(task)


@dataclass
class _Call:
    actor: Any
    task: Task[Any] | None  # None while the worker starts
    killed_because: str | None = None


class RayPool:
    """Replaces a dead worker with a new actor, which waits for room if its node has gone."""

    def __init__(self, job: Job, placement: Placement, device: Device, say: Callable[[str], None]) -> None:
        self.placement, self.size = placement, placement.workers
        self._job, self._device, self._say_once = job, device, cache(say)
        self._actor_class = ray.remote(num_cpus=placement.cpus, num_gpus=placement.gpus)(WorkerProcess)
        self._idle: list[Any] = []
        self._calls: dict[Any, _Call] = {}
        self._failed_starts = 0
        self._last_had_worker = time.monotonic()
        for _ in range(placement.workers):
            self._start_worker()

    @property
    def has_idle_worker(self) -> bool:
        return bool(self._idle)

    def submit(self, task: Task[Any]) -> None:
        actor = self._idle.pop()
        self._calls[actor.run.remote(task)] = _Call(actor, task)

    def wait(self, seconds: float) -> list[tuple[Task[Any], Finished | Died]]:
        self._give_up_without_workers()
        answered, _ = ray.wait(list(self._calls), timeout=seconds)
        outcomes = [self._collect(reference) for reference in answered]
        return [(task, outcome) for task, outcome in outcomes if task]

    def kill(self, task: Task[Any], cause: str) -> None:
        for call in self._calls.values():
            if call.task is task:
                call.killed_because = cause
                ray.kill(call.actor)

    def close(self) -> None:
        for actor in [*self._idle, *(call.actor for call in self._calls.values())]:
            ray.kill(actor)

    def _start_worker(self) -> None:
        actor: Any = self._actor_class.remote()
        self._calls[actor.start.remote(self._job, self.placement.cores, self._device)] = _Call(actor, None)

    def _collect(self, reference: Any) -> tuple[Task[Any] | None, Finished | Died]:
        call = self._calls.pop(reference)
        try:
            outcome = ray.get(reference)
        except RayTaskError as error:
            ray.kill(call.actor)
            raise as_raised(error) from None
        except (RayActorError, OutOfMemoryError) as error:
            ray.kill(call.actor)
            cause = call.killed_because or cause_of_death(error)
            self._failed_starts += call.task is None
            if self._failed_starts >= FAILED_STARTS_PER_WORKER * self.size:
                raise FeatshardError(f"Workers keep dying as they start. The last one: {cause}") from error
            self._start_worker()
            return call.task, Died(cause)
        self._failed_starts = 0
        self._idle.append(call.actor)
        if call.task is None and outcome:
            self._say_once(outcome)
        return call.task, outcome

    def _give_up_without_workers(self) -> None:
        if self._idle or any(call.task for call in self._calls.values()):
            self._last_had_worker = time.monotonic()
        elif time.monotonic() - self._last_had_worker > NO_WORKER_SECONDS:
            raise FeatshardError(
                f"Ray has started no worker in {NO_WORKER_SECONDS:.0f} seconds. Each needs {self.placement.cpus} "
                f"cores and {self.placement.gpus} GPUs; `ray status` shows what is free."
            )


def granted_gpus() -> list[str]:
    return [str(each) for each in ray.get_gpu_ids()]


def show_gpus(gpus: Sequence[str]) -> None:
    """Before CUDA starts in this worker. Ray shows every card to a worker that was granted none."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)


def place_on_cluster(resources: Resources) -> Placement:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return place_workers(nodes, resources.device, resources.workers)


def as_raised(error: RayTaskError) -> Exception:
    """What is meant for users comes bare. Anything else keeps its type and the worker's traceback."""
    return error.cause if isinstance(error.cause, FeatshardError | OSError) else error


def cause_of_death(error: Exception) -> str:
    text = str(error)
    if isinstance(error, OutOfMemoryError):
        return "its node ran out of memory"
    if "node" in text and "died" in text.rpartition("\n")[2]:
        return "its node was lost"
    if "ModuleNotFoundError" in text or "ImportError" in text:
        return "its node lacks featshard or one of its dependencies"
    return "it crashed, or the system killed it"
