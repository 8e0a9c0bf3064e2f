"""What the benchmarks share."""

import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path


def timed[T](work: Callable[[], T]) -> tuple[float, T]:
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


def timed_in_new_process[T](work: Callable[[], T]) -> tuple[float, T]:
    """So that neither side inherits the other's warm allocator or thread pools. Imports are not timed."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(timed, work).result()


def measured_command(*command: object, statuses: tuple[int, ...] = (0,)) -> tuple[float, float, str]:
    """Seconds, peak MB of its largest process, and its output. A small program starts it, because a child's
    peak begins at its parent's."""
    launcher = (
        "import resource, subprocess, sys, time; started = time.perf_counter(); status = subprocess.call(sys.argv[1:]);"
        "print('', time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, status)"
    )
    result = subprocess.run([sys.executable, "-Sc", launcher, *map(str, command)], capture_output=True, text=True)
    output, seconds, kibibytes, status = result.stdout.rsplit(" ", 3)
    if int(status) not in statuses:
        raise RuntimeError(f"{command} failed:\n{result.stderr}")
    return float(seconds), int(kibibytes) * 1024 / 1e6, output


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 0.1 else f"{seconds:.3g} s"


def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    name = re.search(r"model name\s*: (.*)", text)
    bfloat16 = "with" if "avx512_bf16" in text else "without"
    return f"{name[1] if name else platform.machine()}, {os.cpu_count()} cores, {bfloat16} AVX-512 bfloat16"
