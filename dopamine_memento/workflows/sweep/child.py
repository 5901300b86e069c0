"""The process of one job of a sweep or a diagnosis. `job.py` runs this as a module."""

import os
import platform
import signal
import sys
import threading

from dopamine_memento.messages import exit_plainly, say
from dopamine_memento.store import storage
from dopamine_memento.store.run_directory import (
    DiagnosisLayout,
    ExperimentLayout,
    RunDirectory,
    SweepLayout,
    locked,
    runs_in,
)
from dopamine_memento.training.stored_run import StoredRun
from dopamine_memento.workflows.diagnosis.diagnose import diagnose_with
from dopamine_memento.workflows.diagnosis.jobs import BY_COMMAND
from dopamine_memento.workflows.experiment import run_experiment_with
from dopamine_memento.workflows.sweep.grid import read_job
from dopamine_memento.workflows.train import train_with

# An earlier attempt, whose sweep has died, may still be saving.
_LOCK_WAIT_SECONDS = 120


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
    config = read_job(layout, name)
    if command == "train":
        if RunDirectory(directory).config.exists():
            StoredRun(directory).check_not_longer_than(config)
        train_with(RunDirectory(directory), config)
    elif command == "experiment":
        run_experiment_with(ExperimentLayout(directory), config)
    elif command == "diagnose":
        diagnose_with(DiagnosisLayout(directory), config)
    else:
        BY_COMMAND[command](RunDirectory(directory), config)
    with locked(directory):
        for finished in runs_in(directory) if int(drop_replay) else ():
            finished.drop_replay()
        storage.write_text(layout.receipt(name), digest)


if __name__ == "__main__":
    with exit_plainly():
        _main(*sys.argv[1:])
