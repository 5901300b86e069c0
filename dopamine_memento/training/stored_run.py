"""A run on disk, opened for reading."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import gin

from dopamine_memento.config import gin_files
from dopamine_memento.config.configuration import Config
from dopamine_memento.config.setting_kinds import RESUMABLE
from dopamine_memento.envs.atari import plain_game_name
from dopamine_memento.envs.snapshots import verify_snapshots
from dopamine_memento.interfaces import Snapshot, State
from dopamine_memento.messages import UserError
from dopamine_memento.store import snapshots, storage
from dopamine_memento.store.checkpoints import Checkpoint, Checkpoints
from dopamine_memento.store.log_reading import read_metrics
from dopamine_memento.store.run_directory import DiagnosisLayout, ExperimentLayout, RunDirectory
from dopamine_memento.training.progress import Progress
from dopamine_memento.training.runner import Runner, create_runner
from dopamine_memento.training.setup import Setup


def settings_of(config: Config) -> Runner:
    with config.active():
        return create_runner()


def config_at(directory: Path) -> Config:
    """That of the run, experiment or diagnosis in `directory`; an empty one if none has begun."""
    if (diagnosis := DiagnosisLayout(directory)).exists and diagnosis.config.exists():
        return Config().add(gin_files.parse_stored(diagnosis.config.absolute()))
    experiment = ExperimentLayout(directory)
    run = experiment.stage(0) if experiment.exists else RunDirectory(directory)
    path = experiment.config if experiment.exists else run.config
    if not (path.exists() and (experiment.exists or run.exists)):
        return Config()
    config = Config().add(gin_files.parse_stored(path.absolute(), "", _was_written_here(path, run)))
    # Format 1 took a name such as BreakoutNoFrameskip-v4 for the plain game.
    name = config.get(binding := "create_atari_environment.game_name")
    return config.set({binding: plain_game_name(name)}) if isinstance(name, str) else config


def _was_written_here(config: Path, run: RunDirectory) -> bool:
    """Format 1 kept no record of the user's modules, but Orbax noted where and when it saved.

    No archive can set a file's change time, so a download cannot pass for such a run.
    """
    saved_paths = run.inventory().checkpoint_paths(run.checkpoints) if run.exists else []
    for weights in (path / "weights" for path in saved_paths[-1:]):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            note = weights / "commit_success.txt"
            saved = json.loads((weights / "_CHECKPOINT_METADATA").read_bytes())
            age = note.stat().st_ctime - saved["commit_timestamp_nsecs"] / 1e9
            is_in_place = f"{run.checkpoints.resolve()}/" in note.read_text()
            is_unedited = config.stat().st_ctime <= max(
                p.stat().st_ctime for p in (note, run.manifest)
            )
            return is_in_place and abs(age) < 1 and is_unedited
    return False


class StoredRun:
    """Never writes to the run's directory."""

    def __init__(self, path: str | Path) -> None:
        self.directory = RunDirectory(path)
        self.manifest = self.directory.read_manifest()
        self.checkpoints = Checkpoints(self.directory.checkpoints)

    @property
    def stage(self) -> int:
        return self.manifest["memento"]["stage"] if self.manifest["memento"] else 0

    @property
    def steps_before(self) -> int:
        """Those of a fork's parent."""
        return (self.manifest.get("fork") or {}).get("parent_steps", 0)

    def config(self) -> Config:
        self.directory.read_settings()  # Refuses a file that has changed.
        if not self.directory.config.exists():
            raise storage.DamagedFileError(self.directory.config, "there is no such file")
        return config_at(self.directory.path)

    def check_same_run(self, wanted: Config, free: Sequence[str] = ()) -> None:
        """Refuses an operative configuration that differs in more than length or resources."""
        if differences := wanted.differences(self.config(), [*RESUMABLE, *free]):
            raise UserError(
                f"{self.directory.path} was started with another configuration: "
                f"{'; '.join(differences)}. Use a new base_dir."
            )

    def check_logs(self) -> None:
        """They must be intact. Only a run killed before its first checkpoint may begin again."""
        has_gone_on = len(self.metrics()) > 1 or self.directory.is_finished
        if has_gone_on and not self.checkpoints.paths():
            raise UserError(f"{self.directory.path} has logs, but its checkpoints are missing.")

    def is_longer_than(self, settings: Runner) -> bool:
        return bool(self.checkpoints.paths()) and self.progress().is_longer_than(settings)

    def check_not_longer_than(self, config: Config) -> None:
        if self.is_longer_than(settings_of(config)):
            raise UserError(f"{self.directory.path} has already trained for longer than is asked.")

    def is_finished(self, settings: Runner) -> bool:
        """Whether it has finished, and these settings would take it no further."""
        return self.directory.is_finished and self.progress().ended_by(settings) is not None

    def metrics(self) -> list[State]:
        return read_metrics(self.directory)

    def progress(self) -> Progress:
        return self.checkpoints.read_newest(Progress.at)

    def start_states(self, setup: Setup) -> list[Snapshot]:
        stored = [snapshots.load(path) for path in self.directory.start_state_paths()]
        return verify_snapshots(stored, setup.game, setup.agent.stack_size)

    @contextlib.contextmanager
    def built(self, config: Config | None = None) -> Iterator[Setup]:
        """The run's parts, built by its configuration or by `config`, which is then active."""
        with (config or self.config()).active():
            setup = Setup(self.stage)
            if self.stage:
                gin.get_configurable("Memento")()  # Its stored bindings count as used.
            if not setup.game.spec.is_called(self.manifest["game"]):
                raise UserError(
                    f"{self.directory.path} was trained on {self.manifest['game']}, "
                    f"not on {setup.game.spec.game}."
                )
            yield setup

    @contextlib.contextmanager
    def restored(self, config: Config | None = None) -> Iterator[tuple[Setup, Checkpoint]]:
        """The same, with their newest weights."""

        def load(checkpoint: Checkpoint) -> Checkpoint:
            setup.weights = checkpoint.weights(setup.weight_shapes)
            return checkpoint

        with self.built(config) as setup:
            yield setup, self.checkpoints.read_newest(load)
