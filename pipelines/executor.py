"""Chooses where a job runs: in this process, on a private Ray, or on the user's cluster."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from featshard.extract.settings import DEVICES, PRECISIONS, Device
from featshard.pipelines.local_pool import local_pool
from featshard.pipelines.ray_session import ray_session
from featshard.pipelines.reporting import Reporter
from featshard.pipelines.tasks import Job, Pool
from featshard.store.errors import FeatshardError

RAY_FROM_IMAGES = 512  # to extract; below this, starting Ray is a large part of the job


@contextmanager
def open_pool(
    job: Job,
    reporter: Reporter,
    *,
    items: int,
    device: Device,
    workers: int | None,
    address: str | None,
    worth_ray: bool,
) -> Iterator[Pool]:
    """`worth_ray` decides where the user has not. `workers` of 0 means this process, whatever the job."""
    wants_ray = bool(workers or address) or worth_ray
    if workers == 0 or not wants_ray:
        with local_pool(job) as pool:
            yield pool
        return
    with ray_session(address):
        from featshard.pipelines.ray_pool import ray_pool

        with ray_pool(job, device, workers, most_workers=items) as actors:
            reporter.message(actors.placement.describe())
            yield actors


def check_placement(device: str, precision: str, workers: int | None, address: str | None) -> None:
    check_choice("device", device, DEVICES)
    check_choice("precision", precision, PRECISIONS)
    if workers is not None and workers < (1 if address else 0):
        raise FeatshardError("--workers must be at least 1, or 0 to stay in this process without --address.")


def check_choice(option: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise FeatshardError(f"{option} is {value!r}; choose from {', '.join(choices)}.")
