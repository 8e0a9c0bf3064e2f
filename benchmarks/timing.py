"""What the benchmarks share."""

import os
import platform
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


def timed(work: Callable[[], T]) -> tuple[float, T]:
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


def timed_in_new_process(work: Callable[[], T]) -> tuple[float, T]:
    """So that neither side inherits the other's warm allocator or thread pools. Imports are not timed."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(timed, work).result()


def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    name = re.search(r"model name\s*: (.*)", text)
    bfloat16 = "with" if "avx512_bf16" in text else "without"
    return f"{name[1] if name else platform.machine()}, {os.cpu_count()} cores, {bfloat16} AVX-512 bfloat16"
