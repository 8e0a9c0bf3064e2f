"""Chooses where a job runs: in this process, on a private Ray, or on the user's cluster."""

from collections.abc import Iterator
from contextlib import contextmanager

from featshard.extract.settings import Device
from featshard.pipelines.local_pool import local_pool
from featshard.pipelines.ray_session import ray_session
from featshard.pipelines.reporting import Reporter
from featshard.pipelines.tasks import Job, Pool

RAY_FROM_IMAGES = 512  # below this, starting Ray is a large part of the job


@contextmanager
def open_pool(
    job: Job,
    reporter: Reporter,
    *,
    items: int,
    device: Device,
    workers: int | None,
    address: str | None,
    expect_crashes: bool = False,
) -> Iterator[Pool]:
    """`workers` of 0 means this process, whatever the job."""
    wants_ray = bool(workers or address) or items >= RAY_FROM_IMAGES or expect_crashes
    if workers == 0 or not wants_ray:
        with local_pool(job) as pool:
            yield pool
        return
    with ray_session(address):
        from featshard.pipelines.ray_pool import ray_pool

        with ray_pool(job, device, workers, most_workers=items) as actors:
            count, cpus, gpus = actors.placement
            reporter.message(f"Ray workers: {count}, each with {cpus:g} CPU" + (f" and {gpus:g} GPU." if gpus else "."))
            yield actors
