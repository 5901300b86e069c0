"""`sweep`: runs or resumes every run of a grid."""

import hashlib
import shutil
from collections.abc import Sequence
from concurrent import futures
from pathlib import Path

import pandas as pd
from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from dopamine_memento.messages import UserError, say
from dopamine_memento.store import storage
from dopamine_memento.store.run_directory import SweepLayout, locked
from dopamine_memento.training.stopping import stop_requests
from dopamine_memento.training.stored_run import config_at
from dopamine_memento.workflows.sweep import executors, sizing
from dopamine_memento.workflows.sweep.grid import Point, expand
from dopamine_memento.workflows.sweep.job import Job

_REFRESH_SECONDS = 1


def run_sweep(
    base_dir: str | Path,
    gin_files: Sequence[str | Path] = (),
    gin_bindings: Sequence[str] = (),
    dry_run: bool = False,
    ray_address: str | None = None,
) -> pd.DataFrame:
    """Runs what is unfinished, here or on the Ray cluster at `ray_address`, and lists all runs.

    If any fail, the others still run, and a `UserError` then names them. A `dry_run` only checks
    and lists, and writes nothing.
    """
    layout = SweepLayout(Path(base_dir).expanduser().absolute())
    points, resources = expand(gin_files, gin_bindings)
    layout.check_ours()
    points = [p._replace(config=p.config.resuming(config_at(layout.path / p.name))) for p in points]
    if ray_address and not dry_run:
        executors.import_ray(ray_address)
    needs = sizing.measure(points)
    jobs = [_job(layout, point, need) for point, need in zip(points, needs, strict=True)]
    place = None if ray_address else executors.place_here(jobs, resources, dry_run)
    # A cluster's cores and devices are known only once it is joined.
    cores = place.cores if place else resources.cores_per_run or 1
    on_cpu = place.device == "CPU" if place else not resources.use_gpus
    table = pd.DataFrame(
        {
            "run": job.name,
            "status": "finished" if job.is_finished else "to run",
            "memory_gb": job.memory.total_bytes(cores, on_cpu) / 1e9,
            "disk_gb": (need.weight_bytes + (0 if job.drop_replay else need.replay_bytes)) / 1e9,
        }
        for job, need in zip(jobs, needs, strict=True)
    )
    _announce(layout, table)
    if dry_run:
        return table

    with locked(layout.path):
        _write_plan(layout, points)
        if not (jobs := [job for job in jobs if not job.is_finished]):
            return table
        old_log_sizes = list(map(_log_size, jobs))
        with (
            executors.on_this_machine(jobs, resources, place)
            if place
            else executors.on_ray(jobs, resources, str(ray_address))
        ) as results:
            failures = _follow(jobs, results, old_log_sizes)
    if failures:
        say("\n".join(["Failed:", *(f"  {name}: {why}" for name, why in sorted(failures.items()))]))
        raise UserError(f"{len(failures)} of {len(points)} runs failed; see {layout.jobs}.")
    return table.assign(status="finished")


def _job(layout: SweepLayout, point: Point, needs: sizing.Needs) -> Job:
    asked = repr([point.sweep, sorted(point.config.bindings.items())])
    return Job(
        layout,
        point.name,
        point.sweep.command,
        point.sweep.drop_replay,
        hashlib.sha256(asked.encode()).hexdigest(),
        needs.memory,
        Path.cwd(),
    )


def _announce(layout: SweepLayout, table: pd.DataFrame) -> None:
    left = table[table["status"] != "finished"]
    existing = next(path for path in (layout.path, *layout.path.parents) if path.exists())
    say(
        f"Unfinished runs: {len(left)} of {len(table)}. They need about "
        f"{left['memory_gb'].to_numpy().max(initial=0):.1f} GB of memory each at most, and "
        f"{left['disk_gb'].sum():,.1f} GB of disk in all; "
        f"{shutil.disk_usage(existing).free / 1e9:,.0f} GB are free."
    )


def _write_plan(layout: SweepLayout, points: Sequence[Point]) -> None:
    """Runs of an earlier grid stay listed, since their directories stay too."""
    storage.write_json(
        layout.record, {"runs": layout.choices() | {p.name: p.choices for p in points}}
    )
    layout.jobs.mkdir(exist_ok=True)
    for point in points:
        storage.write_text(layout.config(point.name), point.config.to_text())


def _log_size(job: Job) -> int:
    log = job.layout.log(job.name)
    return log.stat().st_size if log.exists() else 0


def _follow(
    jobs: Sequence[Job], results: executors.Futures, old_log_sizes: Sequence[int]
) -> dict[str, str]:
    """Waits for all jobs, with a live table on a terminal, and returns why any of them failed."""
    console = Console(stderr=True, force_jupyter=False, markup=False, highlight=False)
    left = dict(zip(results, zip(jobs, old_log_sizes, strict=True), strict=True))
    failures: dict[str, str] = {}
    live = Live(console=console, transient=True, auto_refresh=False, redirect_stdout=False)
    with stop_requests() as is_asked_to_stop, live:
        while left:
            if is_asked_to_stop():
                console.print("Stopping; the runs save first. Run the same command to resume.")
                raise KeyboardInterrupt
            for result in futures.wait(left, _REFRESH_SECONDS, futures.FIRST_COMPLETED).done:
                job, _ = left.pop(result)
                if cause := executors.failure_of(result):
                    failures[job.name] = cause.splitlines()[0]
                ending = f"failed: {failures[job.name]}" if cause else "finished."
                console.print(
                    f"[{len(jobs) - len(left)}/{len(jobs)}] {job.name} {ending}", soft_wrap=True
                )
            if console.is_terminal:
                running = [job for job, size in left.values() if _log_size(job) > size]
                live.update(_table(running, len(jobs), len(left), len(failures)), refresh=True)
    return failures


def _table(running: Sequence[Job], total: int, left: int, failed: int) -> Table:
    counts = (
        f"{total - left - failed} finished, {failed} failed, {len(running)} running, "
        f"{left - len(running)} waiting"
    )
    table = Table("Run", "Latest", title=counts, title_justify="left", box=None, expand=True)
    for job in running:
        table.add_row(Text(job.name), Text(job.log_tail().rpartition("\n")[2]))
    return table
