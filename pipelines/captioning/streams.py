"""Shares the cores among batches."""

from collections.abc import Callable, Iterable
from contextlib import closing

import torch

from featshard.compute.runtime import Runtime, memory_checked
from featshard.store.threads import map_ahead


def in_streams[T, R](runtime: Runtime, work: Callable[[T], list[R]], batches: Iterable[T], count: int) -> list[R]:
    """The joined results of about `count` batches. A single stream stays on this thread, whose kernels are cached."""
    cores = torch.get_num_threads()
    with memory_checked():
        if (streams := runtime.streams(cores, count)) <= 1:
            return [each for batch in batches for each in work(batch)]
        results = map_ahead(work, batches, threads=streams, ahead=streams)
        with runtime.settings(threads=cores // streams), closing(results):
            return [each for batch in results for each in batch]
