"""What a job may run on. Needs no torch."""

from dataclasses import dataclass
from typing import Literal, get_args

from featshard.store.errors import FeatshardError, check_choice

Device = Literal["auto", "cpu", "cuda"]
Precision = Literal["auto", "float32"]
DEVICES, PRECISIONS = get_args(Device), get_args(Precision)


@dataclass(frozen=True)
class Resources:
    device: Device = "auto"
    precision: Precision = "auto"
    workers: int | None = None  # 0 stays in this process, and None leaves the choice to the job
    address: str | None = None  # of the user's Ray cluster

    def __post_init__(self) -> None:
        check_choice("device", self.device, DEVICES)
        check_choice("precision", self.precision, PRECISIONS)
        if self.workers is not None and self.workers < (1 if self.address else 0):
            raise FeatshardError("--workers must be at least 1, or 0 to stay in this process without --address.")
