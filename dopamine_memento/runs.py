"""`train` and `evaluate`: one run, from its configuration to its directory and back."""

import contextlib
import importlib.metadata
import uuid
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from dopamine_memento import devices, storage
from dopamine_memento.envs import snapshots
from dopamine_memento.interfaces import State
from dopamine_memento.interference import settings as _  # noqa: F401 (registers its gin names)
from dopamine_memento.memento import plateaus, stages  # noqa: F401 (registers its gin names)
from dopamine_memento.memento.inheritance import Inheritance, Memento, inherit
from dopamine_memento.messages import UserError, say
from dopamine_memento.training import logs
from dopamine_memento.training.config import Config
from dopamine_memento.training.evaluation import play_episodes
from dopamine_memento.training.run_directory import RunDirectory, locked, read_rows
from dopamine_memento.training.runner import Runner
from dopamine_memento.training.setup import Setup, Stream
from dopamine_memento.training.stored_run import StoredRun
from dopamine_memento.training.video import VideoRecorder
from dopamine_memento.training.weights import load_weights


def train(
    base_dir: str | Path, gin_files: Sequence[str | Path] = (), gin_bindings: Sequence[str] = ()
) -> pd.DataFrame:
    """Trains or resumes the run in `base_dir`, and returns its metrics, a row per iteration.

    Without gin files, an existing run goes on with its own configuration and the given bindings.
    """
    directory = RunDirectory(base_dir)
    base = StoredRun(base_dir).config() if directory.exists and not gin_files else Config()
    train_with(directory, base.extend(gin_files, gin_bindings))
    return pd.DataFrame(read_rows(directory.metrics))


def train_with(directory: RunDirectory, config: Config) -> None:
    """Everything is checked before anything is written."""
    stored = _open_if_begun(directory)
    with config.active():
        memento = Memento() if config.binds("Memento") else None
        parent = memento.open_parent() if memento and not stored else None
        stage = parent.stage + 1 if parent else stored.stage if stored else 0
        setup = Setup(stage, skip_exploration=bool(memento and not memento.restart_exploration))
        config.check_all_used()
        operative = config.operative()
        inheritance = inherit(memento, parent, setup) if memento and parent else None
        if stored:
            stored.check_same_run(operative)
            start_states = stored.start_states(setup)
        else:
            start_states = inheritance.start_states if inheritance else []
        setup.agent.allocate(len(start_states))

        with locked(directory.path):
            manifest = _write_description(directory, setup, operative, stored, inheritance)
            _announce(directory, manifest)
            if memento and memento.weights == "parent":
                setup.weights = load_weights(directory.inherited / "weights", setup.weights)
            trackers = {plateaus.CHECKPOINT_PART: plateaus.PlateauTracker(directory.best_plateau)}
            Runner(setup, directory, trackers, start_states).run()


def _open_if_begun(directory: RunDirectory) -> StoredRun | None:
    """The manifest claims a directory; its configuration, written last, says that it is ready."""
    if not directory.exists:
        directory.check_unclaimed()
        return None
    stored = StoredRun(directory.path)
    return stored if directory.config.exists() or stored.checkpoints.paths() else None


def _write_description(
    directory: RunDirectory,
    setup: Setup,
    operative: Config,
    stored: StoredRun | None,
    inheritance: Inheritance | None,
) -> State:
    spec = setup.game.spec
    origin = stored.manifest if stored else {"id": uuid.uuid4().hex}
    manifest = {
        "library": "dopamine_memento",
        "id": origin["id"],
        "suite": spec.suite,
        "game": spec.game,
        "agent": operative.get("create_agent.agent_name"),
        "seed": setup.settings.seed,
        "num_iterations": setup.settings.num_iterations,
        "memento": inheritance.summary if inheritance else origin.get("memento"),
        "device": devices.describe_device(),
        "emulator": spec.emulator,
        "versions": {
            package: importlib.metadata.version(package)
            for package in ("dopamine-memento", "jax", "flax", "optax", "numpy")
        },
    }
    storage.write_json(directory.manifest, manifest)
    if inheritance:
        inheritance.write(directory)
    storage.write_text(directory.config, operative.to_text())
    return manifest


def _announce(directory: RunDirectory, manifest: State) -> None:
    say(f"{directory.path}: {manifest['agent']} on {manifest['game']}, on {manifest['device']}.")
    if memento := manifest["memento"]:
        count, score = memento["num_start_states"], memento["start_score"]
        starts = f"{count} start states, median score" if count > 1 else "a start state of score"
        say(f"Memento stage {memento['stage']}: {memento['weights']} weights, {starts} {score:g}.")
        if memento["starts_at_game_start"]:
            say("The parent's score never rose before its game ended: this is the game's start.")


def _level_bindings(run: StoredRun, level: int | None) -> list[str]:
    if level is None:
        return []
    if run.manifest["suite"] != "procgen":
        raise UserError(f"Only Procgen has levels to choose, and this is {run.manifest['game']}.")
    settings = {"start_level": level, "num_levels": 1, "evaluation_levels": "training"}
    return [f"create_procgen_environment.{name} = {value!r}" for name, value in settings.items()]


def evaluate(
    base_dir: str | Path,
    gin_bindings: Sequence[str] = (),
    num_episodes: int = 30,
    snapshot: str | Path | None = None,
    from_game_start: bool = False,
    video: str | Path | None = None,
    iteration: int | None = None,
    level: int | None = None,
) -> pd.DataFrame:
    """Plays fresh episodes with a run's newest weights, and returns a row for each.

    Episodes begin where the run's own do, or at the file `snapshot`, or `from_game_start`.
    `video` is an MP4 file to record one of them in. `iteration` picks a policy that was kept
    (see `Runner.keep_policy_period`), and `level` a Procgen level.
    """
    if num_episodes < 1:
        raise UserError(f"num_episodes must be at least 1, not {num_episodes}.")
    from_game_start = from_game_start or level is not None
    if snapshot and from_game_start:
        raise UserError("Choose either a snapshot, or the start of the game or of a level.")
    if video and Path(video).suffix.lower() != ".mp4":
        raise UserError(f"The video's name must end in .mp4, unlike {str(video)!r}.")
    run = StoredRun(base_dir)
    config = run.config().extend(bindings=gin_bindings).extend(bindings=_level_bindings(run, level))
    with run.restored(config) as (setup, checkpoint), contextlib.ExitStack() as resources:
        if run.stage:
            Memento()  # Its stored bindings have done their work.
        config.check_all_used()
        if iteration is None:
            iteration = max(0, checkpoint.state("progress")["iterations"] - 1)
        elif iteration in (kept := run.directory.kept_policies()):
            setup.weights = load_weights(run.directory.policy_path(iteration), setup.weights)
        else:
            raise UserError(f"No policy was kept at iteration {iteration}, only at {kept}.")
        if snapshot:
            loaded = [snapshots.load(Path(snapshot).expanduser())]
            starts = snapshots.verify(loaded, setup.game, setup.agent.stack_size)
        else:
            starts = [] if from_game_start else run.start_states(setup)
        envs = resources.enter_context(setup.open_evaluation_envs())
        watchers = []
        if video:
            recorder = VideoRecorder(envs, Path(video).expanduser())
            watchers.append(resources.enter_context(contextlib.closing(recorder)))
        seed = setup.seed(Stream.SCORING)
        episodes = play_episodes(envs, setup.agent.policy, seed, starts, num_episodes, *watchers)
    return pd.DataFrame(logs.episode_row("eval", iteration, episode) for episode in episodes)
