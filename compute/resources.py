"""What a job may run on. Needs no torch."""

import re
from dataclasses import dataclass
from typing import Literal, get_args

from featshard.store.errors import FeatshardError, check_choice

Device = Literal["auto", "cpu", "cuda"]
Precision = Literal["auto", "float32"]
DEVICES, PRECISIONS = get_args(Device), get_args(Precision)
_NO_MEMORY = re.compile("out of memory|ALLOC(ATION)?_FAILED|(can't|cannot) allocate memory|bad_alloc", re.IGNORECASE)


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


def ran_out_of_memory(error: BaseException) -> bool:
    """Each library has its own way to say so, and a reader of files may have taken it for damage."""
    said = isinstance(error, RuntimeError | OSError) and _NO_MEMORY.search(str(error))
    return isinstance(error, MemoryError) or bool(said) or bool(error.__cause__ and ran_out_of_memory(error.__cause__))
