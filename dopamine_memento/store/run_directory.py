"""Where runs, experiments, sweeps and diagnoses keep their files. Nothing here imports JAX."""

import contextlib
import errno
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock
import pydantic

from dopamine_memento.interfaces import State
from dopamine_memento.messages import UserError, say
from dopamine_memento.store import format_1, records, storage
from dopamine_memento.store.inventory import EXPERIENCE, Inventory, iteration_in, new_tag


def settings_in(text: str) -> dict[str, str]:
    """The text of each binding. Gin is not asked, as that would import the user's modules."""
    return {
        key: " ".join(value.removeprefix("\\").split())
        for key, value in re.findall(r"^([\w./]+) = (.*(?:\n +.*)*)", text, re.MULTILINE)
    }


def _is_ours(record: Path, config: Path, sign: bytes) -> bool:
    """Other tools use the same names for their records. A damaged one of ours still counts."""
    return record.is_file() and (config.exists() or sign in record.read_bytes())


def check_unclaimed(directory: Path, paths: Iterable[Path]) -> None:
    """Refuses a directory in which we would overwrite files that are not ours."""
    if directory.exists() and not directory.is_dir():
        raise UserError(f"{directory} is a file, not a directory.")
    paths = list(paths)
    # An unfinished diagnosis has no record yet, and is in the way all the same.
    diagnosis = DiagnosisLayout(directory)
    if diagnosis.exists and any(layout(directory).record in paths for layout in _LAYOUTS):
        raise UserError(f"{directory} already holds a diagnosis. Choose another base_dir.")
    for path in paths:
        if os.path.lexists(path):
            raise UserError(
                f"{directory} already holds {path.name}, which this command did not write. "
                "Choose another base_dir."
            )


def check_writable(directory: Path, remedy: str = "Work on a copy that you can write to.") -> None:
    """Refuses a directory in which no file can be made, or that cannot be made itself."""
    existing = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        if error.errno not in (errno.EROFS, errno.EACCES, errno.EPERM):
            raise
        raise UserError(f"{directory} is read-only ({error.strerror}). {remedy}") from None


@contextlib.contextmanager
def locked(directory: Path, wait_seconds: float = 0) -> Iterator[None]:
    """Creates a directory, and keeps other processes from writing to it meanwhile."""
    check_writable(directory)
    directory.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(directory / ".lock", timeout=wait_seconds)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise UserError(f"Another process is already running in {directory}.") from None
    try:
        yield
    finally:
        lock.release()


class RunDirectory:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.manifest = self.path / "manifest.json"
        self.config = self.path / "operative_config.gin"
        self.metrics = self.path / "metrics.jsonl"
        self.episodes = self.path / "episodes.jsonl"
        self.sampling = self.path / "sampling.jsonl"
        self.interference = self.path / "interference.json"
        self.tensorboard = self.path / "tensorboard"
        self.checkpoints = self.path / "checkpoints"
        self.policies = self.path / "policies"
        self.best_plateau = self.path / "best_plateau.npz"
        self.inherited = self.path / "inherited"

    @property
    def exists(self) -> bool:
        return _is_ours(self.manifest, self.config, b"dopamine_memento")

    @property
    def id(self) -> str:
        return self.read_manifest()["id"]

    @property
    def is_finished(self) -> bool:
        """Whether training ran to the end that it was last given, and logged it."""
        return self.exists and self.read_manifest()["finished"]

    @property
    def logs(self) -> tuple[Path, ...]:
        return self.metrics, self.episodes, self.sampling

    @property
    def scores(self) -> Path:
        """Those that a diagnosis has measured."""
        return self.path / "diagnosis_scores.json"

    @property
    def late_weights(self) -> Path:
        return self.path / "late_weights"

    def interference_at(self, iteration: int | None) -> Path:
        """The measurement of a kept policy, or else of the newest checkpoint."""
        middle = "" if iteration is None else f".iteration-{iteration:06d}"
        return self.interference.with_suffix(f"{middle}.json")

    def earlier_interference(self) -> list[Path]:
        return sorted(self.path.glob(f"interference.iteration-{'[0-9]' * 6}.json"))

    def check_unclaimed(self) -> None:
        """Links to scratch space may come first, as nothing behind them is ever overwritten."""
        links = [p for p in (self.checkpoints, self.policies) if p.is_symlink() and p.is_dir()]
        own = [path for path in vars(self).values() if path not in (self.path, *links)]
        check_unclaimed(self.path, [*own, *records_in(self.path)])

    def read_manifest(self) -> State:
        if self.exists:
            return records.read(self.manifest, records.Manifest)
        if (layout := ExperimentLayout(self.path)).exists:
            example = layout.stage(0).path
            raise UserError(f"{self.path} is an experiment: name one of its runs, as {example}.")
        if (diagnosis := DiagnosisLayout(self.path)).exists:
            raise UserError(
                f"{self.path} is a diagnosis: name its best agent, {diagnosis.best.path}, or its "
                f"parent, {diagnosis.parent.path}."
            )
        raise UserError(
            f"{self.path} {'holds no run' if self.path.exists() else 'does not exist'}."
        )

    def write_manifest(self, manifest: State, finished: bool) -> None:
        """Keeps the run's inventory. An unfinished run goes on from its newest checkpoint."""
        inventory = Inventory()
        if self.exists and self.id == manifest["id"]:
            inventory = self.inventory()
            saved, policies = self.saved_iterations(), self._policy_names(inventory)
            inventory.policies = [name for i, name in policies.items() if finished or i < saved]
        inventory.policy_tag = "" if finished else new_tag(manifest["id"])
        self._write(manifest | {"finished": finished}, inventory)

    def inventory(self) -> Inventory:
        manifest = self.read_manifest()
        if "inventory" not in manifest:
            return format_1.find_inventory(self.path)
        try:
            return Inventory.model_validate(manifest["inventory"])
        except pydantic.ValidationError:
            raise storage.DamagedFileError(self.manifest, "its inventory is not valid") from None

    def write_inventory(self, inventory: Inventory) -> None:
        self._write(self.read_manifest(), inventory)

    def _write(self, manifest: State, inventory: Inventory) -> None:
        storage.write_json(self.manifest, manifest | {"inventory": inventory.model_dump()})

    def read_settings(self) -> dict[str, str]:
        """Those of the configuration, which must agree with the manifest's copy."""
        fixed = self.read_manifest().get("settings", {})
        if not self.config.exists():
            return fixed
        settings = settings_in(self.config.read_text("utf-8-sig", "replace"))
        for key, value in fixed.items():
            if settings.get(key) != value:
                raise UserError(f"{self.config} has changed: the run began with {key} = {value}.")
        return settings

    def saved_iterations(self) -> int:
        paths = self.inventory().checkpoint_paths(self.checkpoints) if self.exists else []
        return iteration_in(paths[-1].name) if paths else 0

    @property
    def replay_was_dropped(self) -> bool:
        return self.exists and self.inventory().replay_dropped

    def drop_replay(self) -> None:
        """Only a finished run's. It is marked first, so that it is never taken for damaged."""
        if not self.is_finished:
            return
        if self.checkpoints.is_symlink() or (self.checkpoints / EXPERIENCE).is_symlink():
            say(f"The replay of {self.path} stays: it is behind a link, which a copy may share.")
            return
        inventory = self.inventory()
        inventory.replay_dropped = True
        self.write_inventory(inventory)
        storage.remove_files(self.checkpoints / EXPERIENCE, inventory.replay)

    def check_replay_remains(self) -> None:
        if self.replay_was_dropped:
            raise UserError(f"This needs the replay of {self.path}, which its sweep has dropped.")

    def start_state_paths(self) -> list[Path]:
        """A Memento run's start states; none for any other run."""
        count = (self.read_manifest()["memento"] or {}).get("num_start_states", 0)
        return [self.start_state_path(number) for number in range(count)]

    def policy_path(self, iteration: int) -> Path:
        """Where the weights after that iteration were kept, or are to be."""
        inventory = self.inventory()
        new = f"iteration-{iteration:06d}-{inventory.policy_tag}"
        return self.policies / self._policy_names(inventory).get(iteration, new)

    def kept_policy_path(self, iteration: int) -> Path:
        if iteration not in (kept := self.kept_policies()):
            raise UserError(
                f"No policy was kept at iteration {iteration}, only at {kept}, in {self.path}. "
                "Runner.keep_policy_period keeps them."
            )
        return self.policy_path(iteration)

    def kept_policies(self) -> list[int]:
        """The iterations after which the weights were kept."""
        return list(self._policy_names(self.inventory()))

    def _policy_names(self, inventory: Inventory) -> dict[int, str]:
        tag = inventory.policy_tag
        new = self.policies.glob(f"iteration-{'[0-9]' * 6}-{tag}") if tag else ()
        names = sorted([*inventory.policies, *(path.name for path in new)])
        return {iteration_in(name): name for name in names}

    def start_state_path(self, number: int) -> Path:
        return self.inherited / f"start_state_{number:03d}.npz"


class ExperimentLayout:
    """Where an experiment keeps its runs. Stage 0 is the parent."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.record = self.path / "experiment.json"
        self.config = self.path / "experiment.gin"
        self.curves = self.path / "curves.png"
        self.superseded = self.path / "superseded"

    @property
    def exists(self) -> bool:
        return _is_ours(self.record, self.config, b"earlier_scores")

    def read_record(self) -> State:
        return records.read(self.record, records.ExperimentRecord)

    def stage(self, number: int) -> RunDirectory:
        return RunDirectory(self.path / (f"memento_{number}" if number else "parent"))

    def continued(self, number: int) -> RunDirectory:
        """The control for a Memento stage: the stage before it, trained on."""
        return RunDirectory(self.path / f"continued_{number}")


class SweepLayout:
    """A sweep holds a directory for each run, and beside them each one's gin file and log."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.record = self.path / "sweep.json"
        self.jobs = self.path / "jobs"

    @property
    def exists(self) -> bool:
        return self.record.is_file() and self.jobs.is_dir()

    def check_ours(self) -> None:
        if not self.record.exists():
            others = [RunDirectory(self.path).manifest, ExperimentLayout(self.path).record]
            others.append(DiagnosisLayout(self.path).record)
            check_unclaimed(self.path, [self.jobs, *others])
        self.choices()

    def has_run(self, name: str) -> bool:
        """Other tools write a `sweep.json` too, so that alone is no sign."""
        return self.config(name).exists() or self.receipt(name).exists()

    def choices(self) -> dict[str, State]:
        """By run, and then by axis."""
        return (
            records.read(self.record, records.SweepRecord)["runs"] if self.record.exists() else {}
        )

    def config(self, name: str) -> Path:
        return self.jobs / f"{name}.gin"

    def log(self, name: str) -> Path:
        return self.jobs / f"{name}.log"

    def receipt(self, name: str) -> Path:
        """Says which configuration has finished. It is in the run, so as to be deleted with it."""
        return self.path / name / ".swept"


class DiagnosisLayout:
    """Where a diagnosis keeps its runs. The record is written last, once there is a verdict."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.record = self.path / "diagnosis.json"
        self.config = self.path / "operative_diagnosis.gin"
        self.parent = RunDirectory(self.path / "parent")
        self.best = RunDirectory(self.path / "best")
        self.forks = self.path / "forks"
        self.jobs = self.path / "jobs"

    @property
    def exists(self) -> bool:
        return self.config.is_file() or _is_ours(self.record, self.config, b"compared_with")

    def read_record(self) -> State:
        return records.read(self.record, records.DiagnosisRecord)

    def replicate(self, fork: str, number: int) -> RunDirectory:
        """Replicates are numbered from 0."""
        return RunDirectory(self.forks / f"{fork}_{number}")

    def fork_in(self, run: RunDirectory) -> tuple[str, int] | None:
        """The fork and the replicate that `run` is, if it is one."""
        match = re.fullmatch(r"(.+)_(\d+)", run.path.name)
        return (match[1], int(match[2])) if match and run.path.parent == self.forks else None

    def runs(self) -> list[RunDirectory]:
        """The parent and the forks so far. `best` is a copy of one of them, and is left out."""
        forks = map(RunDirectory, sorted(self.forks.glob("[!.]*")))
        return [run for run in (self.parent, *forks) if run.exists]


_LAYOUTS = (ExperimentLayout, SweepLayout, DiagnosisLayout)


def records_in(path: Path) -> list[Path]:
    """Where an experiment, a sweep and a diagnosis there would have theirs."""
    return [layout(path).record for layout in _LAYOUTS]


def first_run(path: str | Path) -> Path:
    """The run at `path`, or the parent of the experiment or diagnosis there."""
    if (diagnosis := DiagnosisLayout(path)).exists:
        return diagnosis.parent.path
    layout = ExperimentLayout(path)
    return layout.stage(0).path if layout.exists else layout.path


def runs_in(path: Path) -> list[RunDirectory]:
    """The run at `path`, or the runs of the experiment or diagnosis there."""
    if (diagnosis := DiagnosisLayout(path)).exists:
        return [*diagnosis.runs(), *[diagnosis.best] * diagnosis.best.exists]
    return [run for run in map(RunDirectory, [path, *sorted(path.iterdir())]) if run.exists]
