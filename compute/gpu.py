"""Whether there is a GPU that works, and the one thread that runs networks on it."""

import traceback
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from featshard.compute.resources import Device

_THREAD = ThreadPoolExecutor(1, "featshard-gpu")


class Trial(NamedTuple):
    device: torch.device | None = None
    problem: str | None = None  # of a card that is there


def try_gpu() -> Trial:
    """By computing on it: torch calls a card available even if it has no kernels for it."""
    with warnings.catch_warnings(action="ignore"):  # they say the same as the error, at length
        if not torch.cuda.device_count():
            return Trial()
        try:
            return Trial(_computing_device())
        except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
            return Trial(problem=str(error).partition("\n")[0].rstrip("."))


def describe_choice(device: Device) -> str | None:
    """What the user should know about where this process computes. Without a GPU, that is nothing."""
    gpu, problem = Trial() if device == "cpu" else try_gpu()
    if problem:
        return f"Computing on the CPU, because PyTorch cannot use the GPU: {problem}." if device == "auto" else None
    return None if gpu is None else f"Computing on the GPU, {torch.cuda.get_device_name(gpu)}."


def on_gpu_thread[T](work: Callable[[], T]) -> T:
    """cuDNN keeps its plans for each thread and never frees them, so threads that come and go would leak."""
    return _THREAD.submit(_freeing_on_failure, work).result()


def _freeing_on_failure[T](work: Callable[[], T]) -> T:
    """The traceback would hold a failed batch's tensors while the next batch starts."""
    try:
        return work()
    except Exception as error:
        traceback.clear_frames(error.__traceback__)
        raise


def _computing_device() -> torch.device:
    one = torch.ones(1, device="cuda")
    (one + one).item()
    return one.device
