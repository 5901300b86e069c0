"""One run of a sweep, in a process of its own. Ray's workers import this, but never JAX."""

import dataclasses
import os
import platform
import signal
import subprocess
import sys
import threading
from pathlib import Path

import dopamine_memento
from dopamine_memento import machine, storage
from dopamine_memento.envs.pool import child_environment
from dopamine_memento.messages import INTERRUPTED, exit_plainly, say
from dopamine_memento.training.run_directory import SweepLayout, locked, runs_in

# An earlier attempt, whose sweep has died, may still be saving.
_LOCK_WAIT_SECONDS = 120
_LOG_TAIL_BYTES = 4096


@dataclasses.dataclass(frozen=True)
class Job:
    """Its configuration is in a file of the sweep's directory, which every node must see."""

    layout: SweepLayout
    name: str
    command: str
    drop_replay: bool
    digest: str  # Of all that decides whether a finished run is the one asked for.
    memory_bytes: float
    working_directory: Path

    @property
    def is_finished(self) -> bool:
        receipt = self.layout.receipt(self.name)
        return receipt.is_file() and receipt.read_bytes() == self.digest.encode()

    def last_words(self) -> str:
        """The last line of its log."""
        with self.layout.log(self.name).open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
            return log.read().decode(errors="replace").strip().rpartition("\n")[2]


def run_job(
    job: Job, cores: int, retries: int, variables: dict[str, str], stop: threading.Event | None
) -> str | None:
    """Returns why the run failed, if it did."""
    if not job.layout.config(job.name).exists():
        return f"{platform.node()} cannot see {job.layout.path}: all nodes must share it."
    stop = stop or threading.Event()
    for _ in range(1 + retries):
        code = _attempt(job, variables | {machine.CORES_VARIABLE: str(cores)}, stop)
        was_killed = code < 0 or code == INTERRUPTED
        if stop.is_set() or not was_killed:
            break
    if was_killed:
        return f"It was killed {1 + retries} times. Is it running out of memory?"
    return job.last_words().removeprefix("Error: ") if code else None


def _attempt(job: Job, variables: dict[str, str], stop: threading.Event) -> int:
    arguments = [job.layout.path, job.name, job.command, int(job.drop_replay), job.digest]
    with (
        job.layout.log(job.name).open("ab") as log,
        # Leaving this block closes its input, which asks it to stop, and waits for that.
        subprocess.Popen(
            [sys.executable, "-u", "-m", __spec__.name, *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            cwd=job.working_directory if job.working_directory.is_dir() else None,
            env=child_environment(**variables),
            start_new_session=True,  # Ctrl-C is for the sweep.
        ) as child,
    ):
        while child.poll() is None and not stop.wait(0.1):
            pass
    return child.returncode


def _stop_when_input_closes() -> None:
    """That happens however the sweep ends, so no run outlives it."""
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


def _main(base_dir: str, name: str, command: str, drop_replay: str, digest: str) -> None:
    threading.Thread(target=_stop_when_input_closes, daemon=True).start()
    say(f"Starting on {platform.node()}, as process {os.getpid()}.")
    layout = SweepLayout(base_dir)
    directory = layout.path / name
    with locked(directory, _LOCK_WAIT_SECONDS):
        layout.receipt(name).unlink(missing_ok=True)
    run = dopamine_memento.train if command == "train" else dopamine_memento.run_experiment
    run(directory, [layout.config(name)])
    with locked(directory):
        for finished in runs_in(directory) if int(drop_replay) else ():
            finished.drop_replay()
        storage.write_text(layout.receipt(name), digest)


if __name__ == "__main__":
    with exit_plainly():
        _main(*sys.argv[1:])
