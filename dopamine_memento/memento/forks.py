"""Copies of a run that go on training."""

import shutil
from pathlib import Path

from dopamine_memento.training.run_directory import RunDirectory


def fork(parent: Path, destination: Path) -> None:
    """Copies a run, replay and all, so that the copy can be trained on."""
    partial = destination.with_name(destination.name + ".partial")
    shutil.rmtree(partial, ignore_errors=True)
    # The parent's reports and measurements would not describe the copy for long.
    shutil.copytree(
        parent, partial, ignore=shutil.ignore_patterns("report*", "interference.*", "rlds*")
    )
    copy = RunDirectory(partial)
    copy.write_manifest(copy.read_manifest(), finished=False)
    partial.rename(destination)
