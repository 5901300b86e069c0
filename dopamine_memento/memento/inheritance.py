"""What a Memento run takes from its parent: start states, weights and the parent's score."""

import dataclasses
import functools
import statistics
from typing import Literal, NamedTuple

import gin
import numpy as np

from dopamine_memento.envs import snapshots
from dopamine_memento.interfaces import Episode, Snapshot, State, Tree
from dopamine_memento.memento import plateaus
from dopamine_memento.memento.start_states import SELECTORS, Selector
from dopamine_memento.messages import UserError
from dopamine_memento.training.checkpoints import Checkpoint
from dopamine_memento.training.evaluation import play_episodes
from dopamine_memento.training.log_reading import final_score
from dopamine_memento.training.progress import Progress
from dopamine_memento.training.run_directory import RunDirectory
from dopamine_memento.training.setup import Setup, Stream
from dopamine_memento.training.stored_run import StoredRun
from dopamine_memento.training.weights import save_weights


@gin.configurable
@dataclasses.dataclass(frozen=True)
class Memento:
    """Binding any of these makes a run a Memento run."""

    parent_dir: str | None = None
    # By default 'sampled'; on Procgen, where one state would mean one level, 'all'.
    start_states: Literal["sampled", "best", "all", "survivable"] | Selector | None = None
    weights: Literal["parent", "random"] = "parent"
    # Whether epsilon starts again at 1, as in the authors' code.
    restart_exploration: bool = True

    def create_setup(self, stage: int = 1) -> Setup:
        return Setup(stage, skip_exploration=not self.restart_exploration)

    def open_parent(self) -> StoredRun:
        if not self.parent_dir:
            raise UserError("Memento.parent_dir is not set: bind it to the parent's base_dir.")
        try:
            parent = StoredRun(self.parent_dir)
            parent.progress()
        except UserError as error:
            raise UserError(f"Memento.parent_dir: {error}") from None
        return parent


class Inheritance(NamedTuple):
    """The child keeps its own copy, so that extending or deleting the parent changes nothing."""

    start_states: list[Snapshot]
    weights: Tree | None
    summary: State

    def write(self, directory: RunDirectory) -> None:
        directory.inherited.mkdir(exist_ok=True)
        for number, snapshot in enumerate(self.start_states):
            snapshots.save(snapshot, directory.start_state_path(number))
        if self.weights is not None:
            save_weights(directory.inherited / "weights", self.weights)


def inherit(memento: Memento, parent: StoredRun, child: Setup) -> Inheritance:
    """Reads and checks all that `child` needs, and writes nothing."""

    def read(checkpoint: Checkpoint) -> tuple[Progress, list[Snapshot], Tree | None]:
        return (
            Progress.at(checkpoint),
            plateaus.from_state(checkpoint.state(plateaus.CHECKPOINT_PART)),
            checkpoint.weights(child.weights) if memento.weights == "parent" else None,
        )

    game = child.game.spec.game
    try:
        if not child.game.spec.is_called(parent.manifest["game"]):
            raise UserError(f"the parent played {parent.manifest['game']}, but this run {game}.")
        progress, candidates, weights = parent.checkpoints.read_newest(read)
        if not candidates:
            raise UserError("the parent has finished no episode, so it has no plateau yet.")
        candidates = snapshots.verify(candidates, child.game, child.agent.stack_size)
    except UserError as error:
        raise UserError(f"Memento.parent_dir: {error}") from None

    start_states = _select(memento, candidates, parent, child)
    metrics = [row for row in parent.metrics() if row["agent_steps"] <= progress.steps]
    summary = {
        "stage": child.stage,
        "weights": memento.weights,
        "num_start_states": len(start_states),
        "start_score": statistics.median(snapshot.score for snapshot in start_states),
        "starts_at_game_start": all(snapshot.step == 0 for snapshot in start_states),
        "parent_id": parent.manifest["id"],
        "parent_iterations": len(metrics),
        "parent_steps": progress.steps,
        # Of the whole chain before this stage.
        "frames_before": progress.steps * child.game.spec.frames_per_step
        + (parent.manifest["memento"] or {}).get("frames_before", 0),
        "parent_score": final_score(metrics),
    }
    return Inheritance(start_states, weights, summary)


def _select(
    memento: Memento, candidates: list[Snapshot], parent: StoredRun, child: Setup
) -> list[Snapshot]:
    @functools.cache
    def frozen_parent() -> Setup:
        with parent.restored() as (setup, _):
            return setup

    def play(snapshot: Snapshot, num_episodes: int, max_steps: int) -> list[Episode]:
        seed = child.seed(Stream.START_STATES, 1)
        with child.open_trial_envs(num_episodes, max_steps) as envs:
            return play_episodes(envs, frozen_parent().agent.policy, seed, [snapshot], num_episodes)

    choice = memento.start_states or ("all" if child.game.spec.suite == "procgen" else "sampled")
    select = SELECTORS[choice] if isinstance(choice, str) else choice
    chosen = list(select(candidates, np.random.default_rng(child.seed(Stream.START_STATES)), play))
    if not chosen or not all(isinstance(snapshot, Snapshot) for snapshot in chosen):
        raise UserError("Memento.start_states must return a list of one or more snapshots.")
    return chosen
