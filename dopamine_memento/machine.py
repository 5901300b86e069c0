"""The cores and memory that this process may use."""

import ctypes
import os
import platform
import sys
from pathlib import Path

import psutil

# XLA sizes its thread pool by this, and a sweep sets it to share a machine among runs.
CORES_VARIABLE = "PJRT_NPROC"
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def usable_cores() -> int:
    if CORES_VARIABLE in os.environ:
        return int(os.environ[CORES_VARIABLE])
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def usable_memory_bytes() -> int:
    total = psutil.virtual_memory().total
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else "max"
    return total if limit == "max" else min(total, int(limit))


def release_free_memory() -> None:
    """Glibc keeps 200 MB that the compiler has freed, which would take a full run past 8 GB."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
