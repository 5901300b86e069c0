"""Where jobs run. Each executor gives a future for each job, of why it failed or of None."""

import contextlib
import logging
import os
import queue
import re
import socket
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from dopamine_memento import machine
from dopamine_memento.messages import UserError, say
from dopamine_memento.sweeps.grid import Resources
from dopamine_memento.sweeps.job import Job, run_job

Futures = list[Future[str | None]]

_ON_THE_CPU = {"JAX_PLATFORMS": "cpu"}
_CONNECT_SECONDS = 10
_SAVING_SECONDS = 600


class Share(NamedTuple):
    parallel_runs: int
    cores_per_run: int


def share_out(
    num_runs: int, run_bytes: float, cores: int, memory_bytes: int, gpus: int, asked: int | None
) -> Share:
    """As many runs at once as the cores, memory and GPUs allow, with all cores put to use."""
    limits = [num_runs, cores // (asked or 1), int(memory_bytes // run_bytes), gpus or num_runs]
    parallel_runs = max(1, min(limits))
    return Share(parallel_runs, asked or cores // parallel_runs)


@contextlib.contextmanager
def on_this_machine(
    jobs: Sequence[Job], resources: Resources, num_gpus: int, num_runs: int
) -> Iterator[Futures]:
    """Shares are of `num_runs`, finished or not, so that a resumed run keeps its cores."""
    if resources.use_gpus and not num_gpus:
        raise UserError("Resources.use_gpus is set, but JAX finds no GPU here.")
    num_gpus = 0 if resources.use_gpus is False else num_gpus
    parallel_runs, cores = share_out(
        num_runs,
        max(job.memory_bytes for job in jobs),
        machine.usable_cores(),
        machine.usable_memory_bytes(),
        num_gpus,
        resources.cores_per_run,
    )
    say(f"Running {parallel_runs} at once, with {cores} CPU and {min(num_gpus, 1)} GPU each.")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(num_gpus))))
    places: queue.SimpleQueue[dict[str, str]] = queue.SimpleQueue()
    for slot in range(parallel_runs):
        places.put({"CUDA_VISIBLE_DEVICES": visible.split(",")[slot]} if num_gpus else _ON_THE_CPU)
    stop = threading.Event()

    def run(job: Job) -> str | None:
        place = places.get()
        try:
            return run_job(job, cores, resources.retries, place, stop)
        finally:
            places.put(place)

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


@contextlib.contextmanager
def on_ray(jobs: Sequence[Job], resources: Resources, address: str) -> Iterator[Futures]:
    """Joins a running cluster. When a node dies, Ray starts its jobs elsewhere, and they resume."""
    ray = import_ray(address)
    with ray.init(address, logging_level=logging.ERROR):
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        cores_a_gpu = [node.get("CPU", 0) // node["GPU"] for node in nodes if node.get("GPU")]
        use_gpus = bool(cores_a_gpu) if resources.use_gpus is None else resources.use_gpus
        fair_share = min(cores_a_gpu, default=1) if use_gpus else 1
        cores = resources.cores_per_run or max(1, int(fair_share))
        say(f"Asking Ray for {cores} CPU and {use_gpus:d} GPU a run; nodes: {len(nodes)}.")
        task = ray.remote(num_cpus=cores, num_gpus=int(use_gpus), max_retries=resources.retries)
        remote, variables = task(run_job), {} if use_gpus else _ON_THE_CPU
        needs = {"CPU": cores, "GPU": int(use_gpus), "memory": max(j.memory_bytes for j in jobs)}
        if not any(all(node.get(name, 0) >= needs[name] for name in needs) for node in nodes):
            say(f"No node offers {needs}, so runs that need that will wait until one joins.")
        results = [
            remote.options(memory=int(job.memory_bytes)).remote(
                job, cores, resources.retries, variables, None
            )
            for job in jobs
        ]
        try:
            yield [result.future() for result in results]
        finally:
            # Leaving the cluster would kill the runs before they had saved.
            for result in reversed(results):
                ray.cancel(result)
            ray.wait(results, num_returns=len(results), timeout=_SAVING_SECONDS)
