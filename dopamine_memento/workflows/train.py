"""`train`: one run, from its configuration to its directory."""

import importlib.metadata
import uuid
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from dopamine_memento import devices
from dopamine_memento.config.configuration import Config
from dopamine_memento.config.gin_files import import_named
from dopamine_memento.config.setting_kinds import RESUMABLE
from dopamine_memento.interfaces import State
from dopamine_memento.interference.probes import Prober
from dopamine_memento.memento import plateaus
from dopamine_memento.memento.forks import PARENT_DIR, Fork, Origin, open_parent
from dopamine_memento.memento.inheritance import Inheritance, Memento, inherit
from dopamine_memento.messages import UserError, say
from dopamine_memento.remedies.treatment import Treatment
from dopamine_memento.replay.ring import rings_released
from dopamine_memento.store import storage
from dopamine_memento.store.checkpoints import REMEDIES
from dopamine_memento.store.log_reading import read_metrics
from dopamine_memento.store.run_directory import RunDirectory, locked, settings_in
from dopamine_memento.store.weights import arrange, read_arrays
from dopamine_memento.training.hooks import Hook, part_of
from dopamine_memento.training.setup import Setup
from dopamine_memento.training.stored_run import StoredRun
from dopamine_memento.training.training import Training
from dopamine_memento.user_code import libraries_only


def train(
    base_dir: str | Path, gin_files: Sequence[str | Path] = (), gin_bindings: Sequence[str] = ()
) -> pd.DataFrame:
    """Trains or resumes the run in `base_dir`, and returns its metrics, a row per iteration.

    Without gin files, an existing run goes on with its own configuration and the given bindings.
    A new fork that names no agent likewise starts from its parent's configuration.
    """
    directory = RunDirectory(base_dir)
    with libraries_only(directory.exists):
        import_named(gin_files, gin_bindings)
        base = StoredRun(base_dir).config() if directory.exists and not gin_files else Config()
        config = base.extend(gin_files, gin_bindings)
        if config.binds("Fork") and not config.get("create_agent.agent_name"):
            base = open_parent(config.get(PARENT_DIR)).config()
            config = base.extend(gin_files, gin_bindings)
        train_with(directory, config)
        return pd.DataFrame(read_metrics(directory))


def train_with(directory: RunDirectory, config: Config) -> None:
    """Everything is checked before anything is written."""
    stored = _open_if_begun(directory)
    config = config.resuming(stored.config()) if stored else config
    with config.active(), rings_released():
        memento = Memento() if config.binds("Memento") else None
        parent = memento.open_parent() if memento and not stored else None
        stage = getattr(parent, "stage", 0) + 1 if parent else stored.stage if stored else 0
        setup = (memento.create_setup(stage) if memento else Setup()).for_training()
        origin = _origin_of_fork(config, setup, stored)
        fork = origin.summary if origin else stored and stored.manifest.get("fork")
        steps_before = fork["parent_steps"] if fork else 0
        hooks = create_hooks(setup, steps_before)
        probers = [Prober(setup, setup.probes)] if setup.probes else []
        config.check_all_used()
        operative = config.operative()
        if not stored:
            setup.check_environment(launches=bool(memento) or setup.remedies.practice)
        inheritance = inherit(memento, parent, setup) if memento and parent else None
        if stored:
            stored.check_same_run(operative)
            stored.check_logs()
            if stored.is_longer_than(setup.runner):
                say(f"{directory.path} has already trained for longer than that; nothing to do.")
                return
            if stored.is_finished(setup.runner):
                # Going on would only log the iteration that a budget left open once more.
                is_open = (progress := stored.progress()).steps > progress.first_step
                if directory.replay_was_dropped or is_open:
                    return
            directory.check_replay_remains()
            start_states = stored.start_states(setup)
        else:
            start_states = inheritance.start_states if inheritance else []
        setup.agent.allocate()
        manifest = _manifest(setup, operative, stored, inheritance) | (
            {"fork": fork} if fork else {}
        )

        def describe() -> None:
            storage.write_text(directory.config, operative.to_text())
            directory.write_manifest(manifest, finished=False)

        with locked(directory.path):
            if not stored:
                directory.write_manifest(manifest, finished=False)
                if inheritance:
                    inheritance.write(directory)
                describe()
            _announce(directory, manifest, setup)
            if memento and memento.weights == "parent":
                path = directory.inherited / "weights"
                setup.weights = arrange(read_arrays(path), setup.weight_shapes, path)
            training = Training(setup, directory, hooks, start_states, steps_before, probers)
            training.run(describe, origin.restore if origin else None)
            directory.write_manifest(manifest, finished=True)


def create_hooks(setup: Setup, steps_before: int = 0) -> dict[str, Hook]:
    """By the name of their part of a checkpoint. Refuses a remedy that cannot apply."""
    hooks = {part_of(number): hook for number, hook in enumerate(setup.hooks)}
    hooks[plateaus.CHECKPOINT_PART] = keeper = plateaus.PlateauKeeper()
    if setup.remedies.chosen:
        hooks[REMEDIES] = Treatment(setup, keeper, steps_before)
    return hooks


def _origin_of_fork(config: Config, setup: Setup, stored: StoredRun | None) -> Origin | None:
    """A fork needs its parent only until it has a checkpoint of its own."""
    if not config.binds("Fork"):
        return None
    if config.binds("Memento"):
        raise UserError("A run is either a fork or a Memento run: bind only one parent_dir.")
    path = Fork().parent_dir
    return (
        None if stored and stored.checkpoints.paths() else Origin(open_parent(path), config, setup)
    )


def _open_if_begun(directory: RunDirectory) -> StoredRun | None:
    """The manifest claims a directory; its configuration, written last, says that it is ready."""
    if not directory.exists:
        directory.check_unclaimed()
        return None
    stored = StoredRun(directory.path)
    return stored if directory.config.exists() or stored.checkpoints.paths() else None


def _manifest(
    setup: Setup,
    operative: Config,
    stored: StoredRun | None,
    inheritance: Inheritance | None,
) -> State:
    spec = setup.game.spec
    origin = stored.manifest if stored else {"id": uuid.uuid4().hex}
    settings, name = settings_in(operative.to_text()), operative.get("create_agent.agent_name")
    return {
        "library": "dopamine_memento",
        "id": origin["id"],
        "suite": spec.suite,
        "game": spec.game,
        "agent": name if isinstance(name, str) else name.configurable.name,
        "seed": setup.runner.seed,
        "num_iterations": setup.runner.num_iterations,
        "memento": inheritance.summary if inheritance else origin.get("memento"),
        "device": devices.describe_device(),
        "emulator": spec.emulator,
        "versions": {
            package: importlib.metadata.version(package)
            for package in ("dopamine-memento", "jax", "flax", "optax", "numpy")
        },
        "at_default": operative.at_default(),
        "settings": {key: settings[key] for key in settings if key not in RESUMABLE},
    }


def _announce(directory: RunDirectory, manifest: State, setup: Setup) -> None:
    settings = setup.runner
    say(f"{directory.path}: {manifest['agent']} on {manifest['game']}, on {manifest['device']}.")
    if (
        settings.step_budget
        and settings.step_budget + settings.training_steps <= settings.planned_steps
    ):
        say(f"Runner.step_budget will end this run early, at {settings.step_budget:,} steps.")
    steps, bindings = setup.agent.first_update
    if fork := manifest.get("fork"):
        say(f"This fork goes on from its parent's step {fork['parent_steps']:,}.")
    elif steps > settings.total_steps:
        say(
            f"This run's {settings.total_steps:,} steps will teach the agent nothing: its first "
            f"update needs {steps:,}. Lower {bindings}, or raise Runner.num_iterations."
        )
    if memento := manifest["memento"]:
        count, score = memento["num_start_states"], memento["start_score"]
        starts = f"{count} start states, median score" if count > 1 else "a start state of score"
        say(f"Memento stage {memento['stage']}: {memento['weights']} weights, {starts} {score:g}.")
        if memento["starts_at_game_start"]:
            rises = "context" if settings.context_fn else "score"
            say(f"The {rises} never rose in the chosen episodes, so this is the game's start.")
