"""Data-parallel training on Ray actors. Import it only inside a `ray_session`."""

import os
import secrets
import socket
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
import torch
from ray.exceptions import OutOfMemoryError, RayActorError, RayTaskError

from featshard.captioner.runtime import captioner_runtime
from featshard.captioner.training.team import Team
from featshard.pipelines.execution.placement import Placement, visible_gpus
from featshard.pipelines.execution.ray_pool import (
    NO_WORKER_SECONDS,
    as_raised,
    cause_of_death,
    granted_gpus,
    place_on_cluster,
    show_gpus,
)
from featshard.pipelines.reporting import Reporter
from featshard.pipelines.training.worker import TrainingJob
from featshard.store.backends.opening import is_url
from featshard.store.errors import FeatshardError

ATTEMPTS = 3
POLL_SECONDS = 0.5
LOOPBACK = "lo" if sys.platform == "linux" else "lo0"


class TrainerProcess:
    def __init__(self) -> None:
        self._step: tuple[str, int, int] | None = None
        self._messages: list[str] = []

    def check_in(self, job: TrainingJob) -> tuple[str, list[str]]:
        """Its node and its cards, if it can reach the store and the run."""
        store = job.store.location
        if not ((is_url(store) or os.access(store, os.R_OK)) and os.access(job.run.folder, os.W_OK)):
            raise FeatshardError(
                f"The worker on {socket.gethostname()} cannot read {store} or write to {job.run.folder}. "
                "Every node needs both at the same paths as this one, on a shared file system."
            )
        return ray.get_runtime_context().get_node_id(), granted_gpus()

    def train(
        self, job: TrainingJob, team: Team, cores: int, gpus: list[str], meeting_file: Path, on_one_machine: bool
    ) -> None:
        show_gpus(gpus)
        if gpus:  # one worker that fell back to the CPU could not reach the others
            job = replace(job, resources=replace(job.resources, device="cuda"))
        torch.set_num_threads(cores)
        if on_one_machine:
            os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = LOOPBACK
        backend = "nccl" if captioner_runtime(job.resources).on_gpu else "gloo"
        # Through a file: torch's TCP rendezvous listens on every interface.
        store = torch.distributed.FileStore(str(meeting_file), team.size)
        torch.distributed.init_process_group(backend, store=store, rank=team.rank, world_size=team.size)
        job.work(team, lambda *step: setattr(self, "_step", step), self._messages.append)
        torch.distributed.destroy_process_group()

    def news(self) -> tuple[tuple[str, int, int] | None, list[str]]:
        return self._step, [self._messages.pop(0) for _ in range(len(self._messages))]


def train_on_ray(job: TrainingJob, reporter: Reporter) -> None:
    """When a worker is lost, all start again from the last checkpoint, a bounded number of times."""
    for attempt in range(1, ATTEMPTS + 1):
        placement = place_on_cluster(job.resources)
        if 0 < placement.gpus < 1:
            raise FeatshardError("Training takes one worker for each GPU, and there are fewer GPUs than --workers.")
        reporter.message(placement.describe())
        try:
            return _attempt(job, placement, reporter)
        except RayTaskError as error:
            raise as_raised(error) from None
        except (RayActorError, OutOfMemoryError) as error:
            problem = cause_of_death(error)
            if attempt == ATTEMPTS:
                raise FeatshardError(f"Training lost a worker {ATTEMPTS} times. The last one: {problem}.") from error
            reporter.message(f"A worker was lost: {problem}. Going on from the last checkpoint.")


def _attempt(job: TrainingJob, placement: Placement, reporter: Reporter) -> None:
    actor_class: Any = ray.remote(num_cpus=placement.cpus, num_gpus=placement.gpus)(TrainerProcess)
    on_one_machine = len({node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]}) == 1
    actors = [actor_class.options(max_concurrency=2).remote() for _ in range(placement.workers)]
    meeting_file, shared_job = job.run.folder / f".meeting.{secrets.token_hex(4)}.draft", ray.put(job)
    try:
        checks = [actor.check_in.remote(shared_job) for actor in actors]
        if ray.wait(checks, num_returns=len(checks), timeout=NO_WORKER_SECONDS)[1]:
            raise FeatshardError(f"Ray has no room for {placement.workers} workers; `ray status` shows what is free.")
        running = [
            actor.train.remote(shared_job, Team(rank, len(actors)), placement.cores, gpus, meeting_file, on_one_machine)
            for rank, (actor, gpus) in enumerate(zip(actors, visible_gpus(ray.get(checks)), strict=True))
        ]
        while running:
            ended, running = ray.wait(running, timeout=POLL_SECONDS)
            ray.get(ended)
            step, messages = ray.get(actors[0].news.remote())
            for message in messages:
                reporter.message(message)
            if step:
                reporter.progress(*step)
    except RayTaskError:
        # An error is also how the others learn of a lost worker. Then this raises the loss instead.
        ray.get([actor.news.remote() for actor in actors])
        raise
    finally:
        for actor in actors:
            ray.kill(actor)
        meeting_file.unlink(missing_ok=True)
