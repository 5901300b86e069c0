"""Where jobs run. Each executor gives a future for each job, of why it failed or of None."""

import contextlib
import logging
import os
import queue
import re
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from dopamine_memento import machine
from dopamine_memento.machine import child_environment
from dopamine_memento.messages import UserError, cause_in, say
from dopamine_memento.workflows.sweep.grid import Resources
from dopamine_memento.workflows.sweep.job import Job, run_job

Futures = list[Future[str | None]]

_ON_THE_CPU = {"JAX_PLATFORMS": "cpu"}
_CONNECT_SECONDS = 10
_SAVING_SECONDS = 600


class Place(NamedTuple):
    """A share of this machine for each of the runs that can go at once."""

    cores: int
    device: str  # CPU, GPU or TPU.
    variables: list[dict[str, str]]


def failure_of(result: Future[str | None]) -> str | None:
    error = result.exception()
    return f"{type(error).__name__}: {error}" if error else result.result()


def share_out(
    num_runs: int,
    run_bytes: Callable[[int], float],
    cores: int,
    memory_bytes: int,
    accelerators: int,
    asked: int | None,
) -> tuple[int, int]:
    """How many runs go at once, and the cores of each: as many as fit, with all cores in use.

    `run_bytes` is a function of a run's cores, since each of them gets a worker.
    """
    most = max(1, min(num_runs, cores // (asked or 1), accelerators or num_runs))
    for runs in range(most, 1, -1):
        if runs * run_bytes(each := asked or cores // runs) <= memory_bytes:
            return runs, each
    return 1, asked or cores


def find_devices() -> tuple[str, int]:
    """JAX's kind of device and their number, asked in a process that then lets go of them."""
    script = "import jax; print(jax.default_backend().upper(), jax.local_device_count())"
    environment = child_environment(XLA_PYTHON_CLIENT_PREALLOCATE="false")
    child = subprocess.run(
        [sys.executable, "-Pc", script], capture_output=True, text=True, env=environment
    )
    if child.returncode:
        raise UserError(f"JAX cannot start here: {cause_in(child.stderr)}")
    device, count = child.stdout.split()[-2:]
    return device, int(count)


def place_here(jobs: Sequence[Job], resources: Resources, dry_run: bool = False) -> Place:
    """Give it all jobs, finished or not, so that a resumed run keeps its cores."""
    device, count = ("CPU", 0) if resources.use_gpus is False else find_devices()
    if resources.use_gpus and device == "CPU" and not dry_run:
        raise UserError("Resources.use_gpus is set, but JAX finds no GPU or TPU here.")
    if device == "GPU":
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count))))
        accelerators = [{"CUDA_VISIBLE_DEVICES": name} for name in visible.split(",")[:count]]
    else:
        # A process claims every chip of its machine's TPU, so a second one could not start.
        accelerators = [] if device == "CPU" else [{}]
    parallel_runs, cores = share_out(
        len(jobs),
        lambda cores: max(job.memory.total_bytes(cores, device == "CPU") for job in jobs),
        machine.usable_cores(),
        machine.usable_memory_bytes(),
        len(accelerators),
        resources.cores_per_run,
    )
    return Place(cores, device, accelerators[:parallel_runs] or [_ON_THE_CPU] * parallel_runs)


@contextlib.contextmanager
def on_this_machine(jobs: Sequence[Job], resources: Resources, place: Place) -> Iterator[Futures]:
    cores, parallel_runs = place.cores, len(place.variables)
    accelerator = "0 GPU" if place.device == "CPU" else f"1 {place.device}"
    say(f"Running {parallel_runs} at once, with {cores} CPU and {accelerator} each.")
    free: queue.SimpleQueue[dict[str, str]] = queue.SimpleQueue()
    for variables in place.variables:
        free.put(variables)
    stop = threading.Event()

    def run(job: Job) -> str | None:
        variables = free.get()
        try:
            return run_job(job, cores, resources.retries, variables, stop)
        finally:
            free.put(variables)

    pool = ThreadPoolExecutor(parallel_runs)
    try:
        yield [pool.submit(run, job) for job in jobs]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        stop.set()
        pool.shutdown()


def import_ray(address: str) -> Any:
    """Also checks that something listens there, since Ray would go on trying for minutes."""
    try:
        import ray
    except ImportError:
        raise UserError("Ray is missing. In this project's folder: pip install '.[ray]'") from None
    if address == "auto":
        return ray
    if not (match := re.fullmatch(r"([\w.-]+):(\d{1,5})", address)):
        raise UserError(f"ray_address must be 'auto' or HOST:PORT, not {address!r}.")
    try:
        socket.create_connection((match[1], int(match[2])), _CONNECT_SECONDS).close()
    except OSError as error:
        raise UserError(f"No Ray cluster answers at {address} ({error}).") from None
    return ray


def ask_of(nodes: Sequence[dict[str, float]], resources: Resources) -> dict[str, int]:
    """Ray's resources for one run. Ray shows each task only the GPU or TPU chip that it holds."""
    offered = [kind for kind in ("GPU", "TPU") if any(node.get(kind) for node in nodes)]
    if resources.use_gpus is False or not (offered or resources.use_gpus):
        return {"CPU": resources.cores_per_run or 1}
    kind = offered[0] if offered else "GPU"
    shares = [node.get("CPU", 0) // node[kind] for node in nodes if node.get(kind)]
    return {"CPU": resources.cores_per_run or max(1, int(min(shares, default=1))), kind: 1}


@contextlib.contextmanager
def on_ray(jobs: Sequence[Job], resources: Resources, address: str) -> Iterator[Futures]:
    """Joins a running cluster. When a node dies, Ray starts its jobs elsewhere, and they resume."""
    ray = import_ray(address)
    with ray.init(address, logging_level=logging.ERROR):
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        asked = ask_of(nodes, resources)
        cores, on_cpu = asked["CPU"], len(asked) == 1
        sizes = [int(job.memory.total_bytes(cores, on_cpu)) for job in jobs]
        wanted = " and ".join(f"{count} {kind}" for kind, count in asked.items())
        say(f"Asking Ray for {wanted} a run, and up to {max(sizes) / 1e9:.1f} GB.")
        needs = asked | {"memory": max(sizes)}
        if not any(all(node.get(name, 0) >= needs[name] for name in needs) for node in nodes):
            say(f"No node offers {needs}, so runs that need that will wait until one joins.")
        remote = ray.remote(
            num_cpus=cores,
            num_gpus=asked.get("GPU", 0),
            resources={"TPU": 1} if "TPU" in asked else {},
            max_retries=resources.retries,
        )(run_job)
        variables = _ON_THE_CPU if on_cpu else {}
        results = [
            remote.options(memory=size).remote(job, cores, resources.retries, variables, None)
            for job, size in zip(jobs, sizes, strict=True)
        ]
        try:
            yield [result.future() for result in results]
        finally:
            # Leaving the cluster would kill the runs before they had saved.
            for result in reversed(results):
                ray.cancel(result)
            ray.wait(results, num_returns=len(results), timeout=_SAVING_SECONDS)
