"""Copies of a run, which can go on training."""

import contextlib
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from dopamine_memento.store.inventory import EXPERIENCE
from dopamine_memento.store.run_directory import RunDirectory, check_unclaimed

_MARK = ".fork"  # Tells a copy that was cut short from somebody's folder of the same name.
# The parent's reports and measurements would not describe the copy for long.
_RESULTS = shutil.ignore_patterns(
    "report*", "interference.*", "rlds*", "diagnosis_scores.json", "late_weights", ".swept"
)


def _share_or_copy(source: str, destination: str) -> None:
    """Replay never changes, so a hard link will do, where the file system can make one."""
    if Path(source).parent.name == EXPERIENCE:
        with contextlib.suppress(OSError):
            return os.link(Path(source).resolve(), destination)
    shutil.copyfile(source, destination)


def copy_run(
    source: Path, destination: Path, adapt: Callable[[RunDirectory], None] | None = None
) -> None:
    """Copies a run, replay and all. The copy appears whole, adapted, and with no symbolic link."""
    run = RunDirectory(source)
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
    shutil.copytree(
        run.path, partial, ignore=left_out, copy_function=_share_or_copy, dirs_exist_ok=True
    )
    for folder, _, _ in os.walk(partial):  # The source may be read-only.
        os.chmod(folder, os.stat(folder).st_mode | stat.S_IWUSR)
    if adapt:
        adapt(RunDirectory(partial))
    partial.rename(destination)
    (destination / _MARK).unlink()


def reopen(copy: RunDirectory) -> None:
    """For a copy that is to train on."""
    copy.write_manifest(copy.read_manifest(), finished=False)


def supersede(paths: Sequence[Path], folder: Path) -> Path:
    """Runs that no longer answer their question are kept aside, in the folder that is returned."""
    folder.mkdir(exist_ok=True)
    aside = Path(tempfile.mkdtemp(prefix="", dir=folder))
    for path in filter(Path.exists, paths):
        path.rename(aside / path.name)
    return aside
