"""`interference`: from a run's weights to its `interference.json`."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

from dopamine_memento.agents.replay_agent import ReplayAgent
from dopamine_memento.config.configuration import Config
from dopamine_memento.config.gin_files import import_named
from dopamine_memento.interfaces import State
from dopamine_memento.interference import sources
from dopamine_memento.interference.contexts import name_of
from dopamine_memento.interference.matrix import Examples, FrozenLoss, measure_matrix
from dopamine_memento.interference.partition import (
    Partition,
    check_contexts_are_fixed,
    divide,
    with_fixed_contexts,
)
from dopamine_memento.interference.scores import ScoreMatrix, check_contexts_can_be_found
from dopamine_memento.interference.settings import Interference
from dopamine_memento.messages import UserError, ignore, say
from dopamine_memento.replay.ring import rings_released
from dopamine_memento.store import storage
from dopamine_memento.store.checkpoints import Checkpoint
from dopamine_memento.store.run_directory import (
    RunDirectory,
    SweepLayout,
    check_writable,
    first_run,
)
from dopamine_memento.store.weights import arrange, read_arrays
from dopamine_memento.training.progress import Progress
from dopamine_memento.training.setup import Setup, Stream
from dopamine_memento.training.stored_run import StoredRun


def measure_interference(
    base_dir: str | Path,
    gin_files: Sequence[str | Path] = (),
    gin_bindings: Sequence[str] = (),
    iteration: int | None = None,
) -> State:
    """Measures the run in `base_dir`, or an experiment's parent; see `Interference` for bindings.

    Returns what it writes to the run's `interference.json`. An `iteration` names weights that
    `Runner.keep_policy_period` kept. For a sweep, it returns each finished run's, by name.
    """
    import_named(gin_files, gin_bindings)
    sweep = SweepLayout(base_dir)
    if not sweep.exists:
        run = StoredRun(first_run(base_dir))
        return measure_run(run, run.config().extend(gin_files, gin_bindings), iteration=iteration)
    planned = {name: RunDirectory(first_run(sweep.path / name)) for name in sweep.choices()}
    runs = {name: StoredRun(run.path) for name, run in planned.items() if run.is_finished}
    if not runs:
        raise UserError(f"No run of the sweep in {sweep.path} has finished.")
    if len(runs) < len(planned):
        say(f"Leaving out {len(planned) - len(runs)} of {len(planned)} runs, as unfinished.")
    if iteration is not None:
        for run in runs.values():
            run.directory.kept_policy_path(iteration)  # Before hours are spent on the others.
    # Matrices compare only if their transitions are of one kind.
    plays = any(run.directory.replay_was_dropped for run in runs.values())
    return {
        name: measure_run(
            run,
            run.config().extend(gin_files, gin_bindings),
            reuse=True,
            iteration=iteration,
            fixes_contexts=True,
            plays=plays,
        )
        for name, run in runs.items()
    }


@rings_released()
def measure_run(
    run: StoredRun,
    config: Config,
    reuse: bool = False,
    iteration: int | None = None,
    fixes_contexts: bool = False,
    plays: bool = False,
) -> State:
    """With `reuse`, a stored measurement of the same weights and settings is kept.

    With `plays`, fresh play takes the place of the replay. An `iteration` implies that, since its
    replay is gone, and it implies fixed contexts.
    """
    check_writable(run.directory.path)
    path = run.directory.interference_at(iteration)
    # Accelerators round float32 products by default, which would drown small changes.
    with run.restored(config) as (setup, checkpoint), jax.default_matmul_precision("highest"):
        run_config = config.operative()
        run.check_same_run(run_config)
        settings, progress = Interference(), Progress.at(checkpoint)
        own = config.operative().filter(lambda key: key not in run_config.bindings)
        origin: State = {"run_id": run.manifest["id"], "agent_steps": progress.steps}
        written = {str(key): repr(value) for key, value in own.bindings.items()}
        if iteration is not None:
            kept = run.directory.kept_policy_path(iteration)
            setup.weights = arrange(read_arrays(kept), setup.weight_shapes, kept)
            origin["agent_steps"] = run.metrics()[iteration]["agent_steps"]
        if fixes_contexts or iteration is not None:
            settings = with_fixed_contexts(settings, bool(setup.runner.context_fn))
            written["Interference.edges"] = repr(settings.edges)
        if settings.edges:
            check_contexts_are_fixed(settings)
        has_replay = isinstance(setup.agent, ReplayAgent) and not plays and iteration is None
        if has_replay:
            ignore("Interference", "rollout_steps", because="this agent has a replay")
        config.check_all_used()

        old = {"run_id": run.manifest["id"]} | _read_if_intact(path)  # Format 1 did not say.
        # A setting that came with a later release was at its default.
        defaults = {name: repr(own.get(name)) for name in own.at_default()}
        is_same = origin.items() <= old.items() and defaults | old.get("settings", {}) == written
        is_same &= (old.get("source") == "replay") == (has_replay and not settings.dataset)
        # Without its replay, a run keeps what its sweep measured from fresh play.
        is_final = has_replay and run.directory.replay_was_dropped and origin.items() <= old.items()
        if reuse and (is_same or is_final):
            return old
        say(f"Measuring interference in {run.directory.path}.")
        experience = gather(run, setup, checkpoint if has_replay else None, settings)
        measured = _measure(run, setup, experience, settings) | origin | {"settings": written}
        measured["iteration"] = progress.last_iteration if iteration is None else iteration
    # It may be of a checkpoint or a replay that is gone.
    if path.exists() and not is_same:
        names = (f".replaced{f'-{number}' * (number > 1)}.json" for number in itertools.count(1))
        path.rename(next(aside for aside in map(path.with_suffix, names) if not aside.exists()))
    storage.write_json(path, measured)
    return measured


def _read_if_intact(path: Path) -> State:
    try:
        return storage.read_json(path)
    except storage.DamagedFileError:
        return {}


def gather(
    run: StoredRun, setup: Setup, saved: Checkpoint | None, settings: Interference
) -> sources.Experience:
    """The dataset if there is one, else the replay in `saved`, else fresh play."""
    agent = setup.agent
    if settings.dataset:
        experience = sources.from_dataset(setup, settings)
    elif saved and isinstance(agent, ReplayAgent):
        run.directory.check_replay_remains()
        agent.allocate()
        saved.fill(agent.experience)
        agent.set_state(saved.state("agent"))
        experience = sources.from_replay(agent)
    else:
        seed, starts = setup.seed(Stream.INTERFERENCE, 1), run.start_states(setup)
        with setup.open_measuring_envs(sources.PLAYING_LANES) as envs:
            experience = sources.from_play(setup, envs, starts, settings, seed)
    if saved and isinstance(agent, ReplayAgent):
        experience.notes["target_age_updates"] = agent.target_age(saved.state("agent")["updates"])
    return experience


def _measure(
    run: StoredRun, setup: Setup, experience: sources.Experience, settings: Interference
) -> State:
    agent, seed = setup.agent, setup.seed(Stream.INTERFERENCE)
    split = divide(experience, settings, np.random.default_rng(seed))
    arguments = FrozenLoss(agent), Examples(agent, experience), split, settings, seed
    if reason := _why_no_scores(setup, experience, split, settings):
        measured = measure_matrix(*arguments, settings.trace_points) | {"no_scores": reason}
    else:
        with setup.open_measuring_envs(settings.num_episodes) as envs:
            starts, own_seed = run.start_states(setup), setup.seed(Stream.INTERFERENCE, 2)
            scores = ScoreMatrix(agent, envs, starts, split, settings, own_seed)
            measured = measure_matrix(*arguments, settings.trace_points, scores.add)
        measured["scores"] = scores.record()
    name = name_of(settings.context_fn or setup.runner.context_fn)
    name += " of clipped rewards" * bool(experience.notes.get("clipped_rewards"))
    return measured | experience.notes | {"context_function": name}


def _why_no_scores(
    setup: Setup, experience: sources.Experience, split: Partition, settings: Interference
) -> str | None:
    if not settings.num_episodes:
        return "Interference.num_episodes is 0."
    if sum(context.measurable for context in split.contexts) < 2:
        return "They need two usable contexts."
    if experience.notes.get("clipped_rewards"):
        return "The game's scores cannot be matched to contexts of clipped rewards."
    try:
        check_contexts_can_be_found(experience, split, settings)
        setup.check_environment(launches=True)
    except UserError as error:
        return str(error)
    return None
