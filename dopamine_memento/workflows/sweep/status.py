"""Follows a sweep's jobs: a live table on a terminal, and a line as each one ends."""

from collections.abc import Sequence
from concurrent import futures

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from dopamine_memento.training.stopping import stop_requests
from dopamine_memento.workflows.sweep.executors import Futures
from dopamine_memento.workflows.sweep.job import Job

_REFRESH_SECONDS = 1


def log_size(job: Job) -> int:
    log = job.layout.log(job.name)
    return log.stat().st_size if log.exists() else 0


def follow(jobs: Sequence[Job], results: Futures, old_log_sizes: Sequence[int]) -> dict[str, str]:
    """Waits for all jobs, and returns why each of those that failed did."""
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
                error = result.exception()
                if cause := f"{type(error).__name__}: {error}" if error else result.result():
                    failures[job.name] = cause.splitlines()[0]
                ending = f"failed: {failures[job.name]}" if cause else "finished."
                console.print(
                    f"[{len(jobs) - len(left)}/{len(jobs)}] {job.name} {ending}", soft_wrap=True
                )
            if console.is_terminal:
                running = [job for job, size in left.values() if log_size(job) > size]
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
