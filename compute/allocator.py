"""Tells glibc what to do with freed memory."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
KEPT_BYTES, LARGEST_KEPT_BLOCK = 1 << 30, 32 << 20


def keep_freed_memory() -> None:
    """For the rest of the process. glibc would hand a step's working copies of the weights back to the system,
    and faulting them in again takes a tenth of the next step."""
    if libc := _glibc():
        libc.mallopt(M_TRIM_THRESHOLD, KEPT_BYTES)
        libc.mallopt(M_MMAP_THRESHOLD, LARGEST_KEPT_BLOCK)


def release_freed_memory() -> None:
    """What one thread has freed, such as a checkpoint, is of no use to the others."""
    if libc := _glibc():
        libc.malloc_trim(0)


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
