"""Runs a job in this process, on a private Ray, or on the user's cluster."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from featshard.extract.settings import DEVICES, PRECISIONS, Device
from featshard.pipelines.local_pool import local_pool
from featshard.pipelines.ray_session import ray_session
from featshard.pipelines.reporting import Reporter
from featshard.pipelines.scheduler import Ledger, Scheduler
from featshard.pipelines.tasks import Job, Pool
from featshard.store.errors import FeatshardError

RAY_FROM_IMAGES = 512  # to extract; below this, starting Ray is a large part of the job


def execute(
    job: Job,
    ledger: Ledger[Any],
    scratch: Path,
    reporter: Reporter,
    on_progress: Callable[[int], None],
    *,
    device: Device,
    workers: int | None,
    address: str | None,
    worth_ray: bool,
) -> None:
    """`worth_ray` decides where the user has not. `workers` of 0 means this process, whatever the job."""
    pool: Pool
    with ExitStack() as stack:
        if workers == 0 or not (workers or address or worth_ray):
            pool = stack.enter_context(local_pool(job))
        else:
            stack.enter_context(ray_session(address))
            from featshard.pipelines.ray_pool import ray_pool

            pool = stack.enter_context(ray_pool(job, device, workers, most_workers=ledger.remaining()))
            reporter.message(pool.placement.describe())
        Scheduler(pool, ledger, scratch, reporter).run(on_progress)


def check_placement(device: str, precision: str, workers: int | None, address: str | None) -> None:
    check_choice("device", device, DEVICES)
    check_choice("precision", precision, PRECISIONS)
    if workers is not None and workers < (1 if address else 0):
        raise FeatshardError("--workers must be at least 1, or 0 to stay in this process without --address.")


def check_choice(option: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise FeatshardError(f"{option} is {value!r}; choose from {', '.join(choices)}.")
