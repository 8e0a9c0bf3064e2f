"""Runs a job in this process, on a private Ray, or on the user's cluster."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from featshard.compute.resources import Resources
from featshard.pipelines.execution.local_pool import LocalPool
from featshard.pipelines.execution.ray_session import ray_session
from featshard.pipelines.execution.scheduler import Ledger, Scheduler
from featshard.pipelines.execution.tasks import Job, Pool
from featshard.pipelines.reporting import Reporter

RAY_FROM_IMAGES = 512  # to extract; below this, starting Ray is a large part of the job


def execute(
    job: Job,
    ledger: Ledger[Any],
    scratch: Path,
    reporter: Reporter,
    on_progress: Callable[[int], None],
    resources: Resources,
    *,
    worth_ray: bool,
) -> None:
    """`worth_ray` decides where the user has not."""
    pool: Pool
    workers, address = resources.workers, resources.address
    with ExitStack() as stack:
        if workers == 0 or not (workers or address or worth_ray):
            from featshard.compute.gpu import describe_choice

            pool = stack.enter_context(closing(LocalPool(job)))
            if choice := describe_choice(resources.device):
                reporter.message(choice)
        else:
            stack.enter_context(ray_session(address))
            from featshard.pipelines.execution.ray_pool import RayPool, place_on_cluster

            placement = place_on_cluster(resources)
            placement = placement._replace(workers=min(placement.workers, ledger.remaining()))
            reporter.message(placement.describe())
            pool = stack.enter_context(closing(RayPool(job, placement, resources.device, reporter.message)))
        Scheduler(pool, ledger, scratch, reporter).run(on_progress)
