"""The cores and memory that this process may use."""

import ctypes
import itertools
import math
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


def usable_cores() -> int:
    if CORES_VARIABLE in os.environ:
        return int(os.environ[CORES_VARIABLE])
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    quotas = _limits("cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    return min([cores, *(math.ceil(quota / period) for quota, period in quotas)])


def workers_for(cores: int) -> int:
    """All cores of a small machine; on a larger one, two are left to feed the accelerator."""
    return cores if cores <= 4 else cores - 2


def usable_memory_bytes() -> int:
    limits = _limits("memory", ["memory.max"], ["memory.limit_in_bytes"])
    return min([psutil.virtual_memory().total, *(limit for (limit,) in limits)])


def private_bytes(process: psutil.Process) -> int:
    """Its resident memory, less the files and libraries that other processes can share."""
    memory = process.memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def check_memory(what: str, num_bytes: int, sized_by: str) -> None:
    if num_bytes > (total := usable_memory_bytes()):
        raise UserError(
            f"{what} would take {num_bytes / 1e9:,.1f} GB, but this machine has "
            f"{total / 1e9:.1f} GB. Lower {sized_by}."
        )


def _limits(controller: str, v2_files: list[str], v1_files: list[str]) -> Iterator[list[int]]:
    """Those of this process's control groups and their parents: a container's, or Slurm's."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        # Version 1 mounts controllers under their joint name, with a link for each of them.
        mounts, files = ({controllers, controller}, v1_files) if controllers else ({""}, v2_files)
        group = Path(name.lstrip("/"))
        for mount, folder in itertools.product(mounts, (group, *group.parents)):
            paths = [_GROUPS / mount / folder / file for file in files]
            words = [word for path in paths if path.is_file() for word in path.read_text().split()]
            if words and words[0] not in ("max", "-1"):
                yield [int(word) for word in words]


def release_free_memory() -> None:
    """Glibc keeps 200 MB that the compiler has freed, which would take a full run past 8 GB."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def child_environment(**variables: str) -> dict[str, str]:
    """For a new interpreter that must find the libraries that this one does.

    The working directory is left out, since a file there could pass for an optional library.
    """
    folders = [path for path in map(os.path.realpath, sys.path) if path != os.getcwd()]
    search_path = os.pathsep.join([*folders, str(Path(__file__).parents[1])])
    return os.environ | variables | {"PYTHONPATH": search_path}
