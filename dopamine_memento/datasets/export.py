"""`export`: a run's replay, or fresh play, as an RLDS dataset."""

import contextlib
import shutil
from collections.abc import Generator, Iterator
from pathlib import Path

import numpy as np
from tqdm.auto import tqdm

from dopamine_memento.agents.replay_agent import ReplayAgent
from dopamine_memento.datasets.reading import INFO, METADATA
from dopamine_memento.datasets.trajectories import whole_episodes
from dopamine_memento.datasets.writing import DATASET_NAME, write_dataset
from dopamine_memento.interfaces import State, Step
from dopamine_memento.messages import UserError, say
from dopamine_memento.replay.stored_steps import StoredSteps
from dopamine_memento.store import storage
from dopamine_memento.store.checkpoints import Checkpoint
from dopamine_memento.store.run_directory import check_writable, first_run, locked
from dopamine_memento.training.evaluation import play_rounds
from dopamine_memento.training.progress import Progress
from dopamine_memento.training.setup import Setup, Stream
from dopamine_memento.training.stored_run import StoredRun

_OWN_FILES = {METADATA, INFO, "features.json"}
_SCRATCH = ".export"

_Steps = Generator[Step]


def export_dataset(
    base_dir: str | Path,
    output_dir: str | Path | None = None,
    play_episodes: int | None = None,
    overwrite: bool = False,
) -> Path:
    """Writes the whole episodes in the run's replay, or `play_episodes` fresh ones.

    Returns the directory, by default the run's `rlds/`, for `tfds.builder_from_directory`.
    """
    if play_episodes is not None and play_episodes < 1:
        raise UserError(f"play_episodes must be at least 1, not {play_episodes}.")
    run = StoredRun(first_run(base_dir))
    target = Path(output_dir or run.directory.path / "rlds").expanduser().resolve()
    check_writable(target, "Choose an --output_dir that you can write to.")
    _check_target(target, overwrite)
    with run.restored() as (setup, newest), _replacing(target) as partial:
        if play_episodes:
            metadata = _write(partial, setup, _played_steps(run, setup, play_episodes), newest)
            metadata |= {"source": "fresh play", "transitions_left_out": 0}
        else:
            # Damage shows only as the replay streams by, so the whole export falls back.
            metadata = run.checkpoints.read_newest(
                lambda saved: _write(partial, setup, _replay_steps(run, setup, saved), saved)
            )
        storage.write_json(partial / METADATA, metadata | {"run_id": run.manifest["id"]})
    exported, left_out = metadata["transitions"], metadata["transitions_left_out"]
    say(f"Exported {metadata['episodes']:,} episodes, with {exported:,} transitions.")
    if not play_episodes:
        share = left_out / (exported + left_out)
        say(
            f"Left out {left_out:,} transitions ({share:.0%} of the replay), "
            "whose episodes are unfinished or partly overwritten."
        )
    return target


def _write(directory: Path, setup: Setup, steps: _Steps, checkpoint: Checkpoint) -> State:
    """Returns the metadata."""
    spec, transitions = setup.game.spec, 0

    def counted() -> _Steps:
        nonlocal transitions
        for number, step in enumerate(steps):
            # The oldest round's steps end transitions whose beginnings are gone.
            transitions += int(np.count_nonzero(~step.is_first)) if number else 0
            yield step

    with contextlib.closing(steps):
        bar = tqdm(whole_episodes(counted(), spec), unit=" episodes", leave=False, disable=None)
        lengths = write_dataset(directory, bar, spec)
    if not lengths:
        raise UserError("The replay holds no whole episode. Use --play_episodes.")
    return {
        "game": spec.game,
        "source": "replay",
        "agent_steps": Progress.at(checkpoint).steps,
        "episodes": len(lengths),
        "transitions": sum(lengths),
        "transitions_left_out": transitions - sum(lengths),
    }


def _replay_steps(run: StoredRun, setup: Setup, checkpoint: Checkpoint) -> _Steps:
    if not isinstance(agent := setup.agent, ReplayAgent):
        raise UserError(f"{run.manifest['agent']} keeps no replay. Use --play_episodes.")
    run.directory.check_replay_remains()
    stored = StoredSteps(
        agent.layout,
        setup.runner.num_envs,
        agent.experience_steps,
        checkpoint.state("agent")["replay"]["ring"],
    )
    for rows in checkpoint.segments:
        with checkpoint.open_segment(rows) as read_into:
            yield from stored.read(rows, read_into)


def _played_steps(run: StoredRun, setup: Setup, count: int) -> _Steps:
    """The episodes that `evaluate` plays."""
    seed, starts = setup.seed(Stream.SCORING), run.start_states(setup)
    with setup.open_evaluation_envs() as envs:
        rounds = play_rounds(envs, setup.agent.policy, seed, starts, lambda begun, _: begun < count)
        yield from (step for step, _ in rounds)


def _check_target(target: Path, overwrite: bool) -> None:
    names = [path.name for path in target.iterdir()] if target.exists() else []
    names = [name for name in names if name != _SCRATCH]
    shards = [name for name in names if name.startswith(f"{DATASET_NAME}-train.")]
    if foreign := sorted(set(names) - {*shards, *(_OWN_FILES if shards else ())}):
        raise UserError(f"{target} holds {foreign[0]}, which is not ours. Choose an --output_dir.")
    if names and not overwrite:
        raise UserError(f"{target} holds an earlier export. Add --overwrite, or an --output_dir.")


@contextlib.contextmanager
def _replacing(target: Path) -> Iterator[Path]:
    """An earlier export stays until the new one is whole."""
    new = target / _SCRATCH / "new"
    with locked(new.parent):
        shutil.rmtree(new, ignore_errors=True)  # What a killed export left.
        new.mkdir()
        try:
            yield new
            # Without this file nothing opens the directory, so old and new are never read together.
            (target / INFO).unlink(missing_ok=True)
            for path in sorted(new.iterdir(), key=lambda path: path.name == INFO):
                path.replace(target / path.name)
        finally:
            shutil.rmtree(new.parent, ignore_errors=True)
