"""`interference`: from a run's checkpoint to its `interference.json`."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from dopamine_memento.agents.agent import Agent
from dopamine_memento.agents.replay_agent import ReplayAgent
from dopamine_memento.config.configuration import Config
from dopamine_memento.config.gin_files import import_named
from dopamine_memento.interfaces import State
from dopamine_memento.interference.contexts import Situations
from dopamine_memento.interference.matrix import Probe
from dopamine_memento.interference.partition import Partition, episode_numbers, partition
from dopamine_memento.interference.settings import Interference
from dopamine_memento.interference.sources import Experience, gather
from dopamine_memento.messages import UserError, ignore, say
from dopamine_memento.replay.ring import rings_released
from dopamine_memento.store import storage
from dopamine_memento.store.run_directory import check_writable, first_run
from dopamine_memento.training.progress import Progress
from dopamine_memento.training.setup import Stream
from dopamine_memento.training.stored_run import StoredRun


def measure_interference(
    base_dir: str | Path, gin_files: Sequence[str | Path] = (), gin_bindings: Sequence[str] = ()
) -> State:
    """Measures the run in `base_dir`, or an experiment's parent; see `Interference` for bindings.

    Returns what it writes to the run's `interference.json`.
    """
    import_named(gin_files, gin_bindings)
    run = StoredRun(first_run(base_dir))
    return measure_run(run, run.config().extend(gin_files, gin_bindings))


@rings_released()
def measure_run(run: StoredRun, config: Config, reuse: bool = False) -> State:
    """With `reuse`, a stored measurement of the same checkpoint and settings is kept."""
    check_writable(run.directory.path)
    path = run.directory.interference
    # Accelerators round float32 products by default, which would drown small changes.
    with run.restored(config) as (setup, checkpoint), jax.default_matmul_precision("highest"):
        run_config = config.operative()
        run.check_same_run(run_config)
        settings = Interference()
        if isinstance(setup.agent, ReplayAgent):
            ignore("Interference", "rollout_steps", because="this agent has a replay")
        config.check_all_used()
        own = {k: v for k, v in config.operative().bindings.items() if k not in run_config.bindings}
        origin = {
            "run_id": run.manifest["id"],
            "agent_steps": Progress.at(checkpoint).steps,
            "settings": {str(key): repr(value) for key, value in own.items()},
        }
        old = {"run_id": run.manifest["id"]} | _read_if_intact(path)  # Format 1 did not say.
        if reuse and origin.items() <= old.items():
            return old
        say(f"Measuring interference in {run.directory.path}.")
        experience = gather(run, setup, checkpoint, settings)
        measured = measure(setup.agent, experience, settings, setup.seed(Stream.INTERFERENCE))
        context_fn = settings.context_fn or setup.runner.context_fn
        name = getattr(context_fn, "__name__", "context") if context_fn else "score"
        measured |= origin | {"context_function": name}
        if measured.get("clipped_rewards"):
            measured["context_function"] += " of clipped rewards"
    # It may be of a checkpoint or a replay that is gone.
    if path.exists() and not origin.items() <= old.items():
        names = (f".replaced{f'-{number}' * (number > 1)}.json" for number in itertools.count(1))
        path.rename(next(aside for aside in map(path.with_suffix, names) if not aside.exists()))
    storage.write_json(path, measured)
    return measured


def _read_if_intact(path: Path) -> State:
    try:
        return storage.read_json(path)
    except storage.DamagedFileError:
        return {}


def measure(
    agent: Agent, experience: Experience, settings: Interference, seed: Sequence[int]
) -> State:
    rng = np.random.default_rng(seed)
    split = _partition(experience, settings, rng)
    contexts = [context for context in split.contexts if context.measurable]
    count, repeats = len(split.contexts), settings.num_repeats
    probe = Probe(agent, experience, contexts, settings, rng) if contexts else None
    trace_updates = probe.trace_updates if probe else [0]

    # Relative changes, with NaN for gaps. The last row is the control, which trains on all.
    traces = np.full((repeats, count + 1, len(trace_updates), count), np.nan)
    on_training = np.full((repeats, count + 1, count), np.nan)
    cosines, losses_before = np.full((count, count), np.nan), np.full(count, np.nan)
    if probe:
        columns = np.flatnonzero([context.measurable for context in split.contexts])
        rows = {int(row): split.contexts[row].training for row in columns}
        rows[count] = np.concatenate(list(rows.values()))
        jobs = [(repeat, row) for repeat in range(repeats) for row in rows]
        for repeat, row in tqdm(jobs, unit=" rows", leave=False, disable=None):
            # Each row has its own stream, so it does not depend on which others are measured.
            after = probe.train_on(rows[row], np.random.default_rng([*seed, 1 + repeat, 1 + row]))
            traces[repeat, row][:, columns] = _change(after.held_out, probe.before.held_out)
            on_training[repeat, row, columns] = _change(after.training, probe.before.training)
        cosines[np.ix_(columns, columns)] = probe.gradient_cosines()
        losses_before[columns] = probe.before.held_out

    changes = traces[:, :, -1]
    arrays = {
        "relative_change": changes[:, :-1].mean(axis=0),
        "relative_change_on_training_data": on_training[:, :-1].mean(axis=0),
        "control": changes[:, -1].mean(axis=0),
        "relative_to_control": (changes[:, :-1] - changes[:, -1:]).mean(axis=0),
        "gradient_cosines": cosines,
        "loss_before": losses_before,
        "repeats": changes[:, :-1],
        "control_repeats": changes[:, -1],
        "traces": traces[:, :-1].mean(axis=0).swapaxes(1, 2),
    }
    return {
        "contexts": [context.label for context in split.contexts],
        "merged": split.merged,
        "values_left_out": split.values_left_out,
        "training_transitions": [len(context.training) for context in split.contexts],
        "held_out_transitions": [len(context.held_out) for context in split.contexts],
        "trace_updates": trace_updates,
        **{name: _with_nulls(array) for name, array in arrays.items()},
        "transfer": _transfer(changes[:, :-1]),
        "transfer_relative_to_control": _transfer(changes[:, :-1] - changes[:, -1:]),
        **experience.notes,
    }


def _partition(
    experience: Experience, settings: Interference, rng: np.random.Generator
) -> Partition:
    ring, ids = experience.ring, experience.ids
    if not len(ids):
        return Partition([], merged=False, values_left_out=0)
    situations = Situations(*(ring.read(field, ids) for field in Situations._fields))
    values = np.asarray(
        settings.context_fn(situations) if settings.context_fn else situations.context
    )
    if (
        values.shape != ids.shape
        or values.dtype.kind not in "biuf"
        or not np.isfinite(values).all()
    ):
        raise UserError("Interference.context_fn must return one finite number per transition.")
    return partition(values.astype(float), episode_numbers(ring, ids), settings, rng)


def _change(after: np.ndarray, before: np.ndarray) -> np.ndarray:
    """(after − before) / before, which a loss of zero leaves undefined."""
    return (after - before) / np.where(before > 0, before, np.nan)


def _transfer(matrices: np.ndarray) -> State:
    """For each repeat, the mean of each region of its [trained, measured] matrix."""
    trained, measured = np.indices(matrices.shape[1:])
    known = np.isfinite(matrices).all(axis=0)
    regions = {
        "diagonal": trained == measured,
        "off_diagonal": trained != measured,
        "backward": trained > measured,
        "forward": trained < measured,
    }
    return {
        name: matrices[:, region & known].mean(axis=1).tolist() if (region & known).any() else None
        for name, region in regions.items()
    }


def _with_nulls(array: np.ndarray) -> Any:
    return np.where(np.isfinite(array), array, np.array(None)).tolist()
