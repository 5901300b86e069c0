"""Copies of a run that go on training."""

import shutil
from pathlib import Path

from dopamine_memento.store.inventory import EXPERIENCE
from dopamine_memento.store.run_directory import RunDirectory, check_unclaimed

_MARK = ".fork"  # Tells a copy that was cut short from somebody's folder of the same name.
# The parent's reports and measurements would not describe the copy for long.
_RESULTS = shutil.ignore_patterns("report*", "interference.*", "rlds*")


def fork(parent: Path, destination: Path) -> None:
    """Copies a run, replay and all, so that the copy can be trained on. It holds no links."""
    run = RunDirectory(parent)
    inventory = run.inventory()
    own = {
        run.checkpoints: [*inventory.checkpoints, EXPERIENCE],
        run.checkpoints / EXPERIENCE: inventory.replay,
        run.policies: [run.policy_path(iteration).name for iteration in run.kept_policies()],
    }

    def left_out(folder: str, names: list[str]) -> set[str]:
        wanted = {name for name in own.get(Path(folder), names) if Path(folder, name).exists()}
        return set(names) - wanted | _RESULTS(folder, names)

    partial = destination.with_name(destination.name + ".partial")
    if (partial / _MARK).exists():
        shutil.rmtree(partial)
    check_unclaimed(partial, partial.glob("*"))
    partial.mkdir(parents=True, exist_ok=True)
    (partial / _MARK).touch()
    shutil.copytree(run.path, partial, ignore=left_out, dirs_exist_ok=True)
    copy = RunDirectory(partial)
    copy.write_manifest(copy.read_manifest(), finished=False)
    partial.rename(destination)
    (destination / _MARK).unlink()
