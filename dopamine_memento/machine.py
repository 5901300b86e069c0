"""The cores and memory that this process may use."""

import ctypes
import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from dopamine_memento.messages import UserError

# XLA sizes its thread pool by this, and a sweep sets it to share a machine among runs.
CORES_VARIABLE = "PJRT_NPROC"
_OWN_GROUPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # Versions 2 and 1.


def usable_cores() -> int:
    if CORES_VARIABLE in os.environ:
        return int(os.environ[CORES_VARIABLE])
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def usable_memory_bytes() -> int:
    limits = [path.read_text().strip() for path in _memory_limit_files() if path.is_file()]
    return min([psutil.virtual_memory().total, *(int(text) for text in limits if text != "max")])


def check_memory(what: str, num_bytes: int, sized_by: str) -> None:
    if num_bytes > (total := usable_memory_bytes()):
        raise UserError(
            f"{what} would take {num_bytes / 1e9:,.1f} GB, but this machine has "
            f"{total / 1e9:.1f} GB. Lower {sized_by}."
        )


def _memory_limit_files() -> Iterator[Path]:
    """Those of this process's control groups and their parents: a container's, or Slurm's."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controller, name = line.split(":", 2)
        if controller in _LIMIT_FILES:
            group = Path(name.lstrip("/"))
            for folder in (group, *group.parents):
                yield _GROUPS / controller / folder / _LIMIT_FILES[controller]


def release_free_memory() -> None:
    """Glibc keeps 200 MB that the compiler has freed, which would take a full run past 8 GB."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
