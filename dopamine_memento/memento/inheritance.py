"""What a Memento run takes from its parent: start states, weights and the parent's score."""

import contextlib
import dataclasses
import functools
import statistics
from collections.abc import Iterator
from typing import Literal, NamedTuple

import gin
import numpy as np

from dopamine_memento.agents import schedules
from dopamine_memento.envs.pool import EnvPool
from dopamine_memento.envs.snapshots import verify_snapshots
from dopamine_memento.interfaces import Episode, Snapshot, State, Tree
from dopamine_memento.memento import plateaus
from dopamine_memento.memento.start_states import SELECTORS, Selector
from dopamine_memento.messages import UserError, say
from dopamine_memento.store import snapshots, storage
from dopamine_memento.store.checkpoints import Checkpoint
from dopamine_memento.store.log_reading import final_score
from dopamine_memento.store.run_directory import RunDirectory
from dopamine_memento.store.weights import arrange, by_name, save_weights
from dopamine_memento.training.evaluation import PolicyFactory, play_episodes
from dopamine_memento.training.progress import Progress
from dopamine_memento.training.setup import Setup, Stream
from dopamine_memento.training.stored_run import StoredRun

FOUND_PLATEAUS = "found_plateaus.npz"
# A run, or the content of that file, which `find_plateaus` writes.
Parent = StoredRun | State


@gin.configurable
@dataclasses.dataclass(frozen=True)
class Memento:
    """Binding any of these makes a run a Memento run.

    Args:
        parent_dir: The `base_dir` of a run, or of `find_plateaus`.
        start_states: How to choose among the parent's plateaus. By default that is 'sampled', but
            on Procgen, where one state would mean one level, 'all'.
        weights: 'parent' copies all that the parent has learned, and 'random' nothing.
        restart_exploration: Whether epsilon starts again at 1, as in the authors' code.
        restart_schedule: Whether a schedule of the learning rate starts again. If not, the rate is
            what the parent would have had if it had trained on.
    """

    parent_dir: str | None = None
    start_states: Literal["sampled", "best", "all", "survivable"] | Selector | None = None
    weights: Literal["parent", "random"] = "parent"
    restart_exploration: bool = True
    restart_schedule: bool = False

    def create_setup(self, stage: int = 1) -> Setup:
        return Setup(stage, skip_exploration=not self.restart_exploration)

    def open_parent(self) -> "Parent":
        if not self.parent_dir:
            raise UserError("Memento.parent_dir is not set: bind it to the parent's base_dir.")
        with _blaming_the_parent():
            if not (found := RunDirectory(self.parent_dir).path / FOUND_PLATEAUS).exists():
                return StoredRun(self.parent_dir)
            if self.weights == "parent":
                raise UserError(
                    "an outside policy has no weights. Bind Memento.weights = 'random'."
                )
            return storage.load_tree(found)


@contextlib.contextmanager
def _blaming_the_parent() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"Memento.parent_dir: {error}") from None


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


def inherit(memento: Memento, parent: Parent, child: Setup) -> Inheritance:
    """Reads and checks all that `child` needs, and writes nothing. The child may add parameters."""
    spec = child.game.spec

    def read(checkpoint: Checkpoint) -> tuple[int, State, Tree | None]:
        copies = memento.weights == "parent"
        weights = _copy_weights(checkpoint, child) if copies else None
        return Progress.at(checkpoint).steps, checkpoint.state(plateaus.CHECKPOINT_PART), weights

    with _blaming_the_parent():
        origin = parent.manifest if isinstance(parent, StoredRun) else parent["outside_policy"]
        if not spec.is_called(origin["game"]):
            raise UserError(f"the parent played {origin['game']}, but this run {spec.game}.")
        if isinstance(parent, StoredRun):
            steps, kept, weights = parent.checkpoints.read_newest(read)
            metrics = [row for row in parent.metrics() if row["agent_steps"] <= steps]
        else:
            steps, kept, weights, metrics = 0, parent, None, []
        if not (candidates := plateaus.from_state(kept)):
            raise UserError("the parent has finished no episode, so it has no plateau yet.")
        candidates = verify_snapshots(candidates, child.game, child.agent.stack_size)

    if memento.restart_schedule:
        if weights is None or not schedules.has_schedule(child.agent):
            raise UserError("Memento.restart_schedule would have no effect: none is inherited.")
        weights = schedules.with_counts(weights, lambda _: 0)
    elif weights and schedules.is_spent(child.agent, weights["agent"]):
        raise UserError(
            "The learning rate has come to 0 by the parent's end, so the Memento agent could not "
            "learn. Launch one with `train`, and bind a schedule that goes on or "
            "Memento.restart_schedule = True."
        )
    starts = _select(memento, candidates, parent, child)
    is_later = statistics.median(snapshot.step for snapshot in starts) > 0
    summary = {
        "stage": child.stage,
        "weights": memento.weights,
        "num_start_states": len(starts),
        "start_score": statistics.median(snapshot.score for snapshot in starts),
        "handover": statistics.median(start.context for start in starts) if is_later else None,
        "starts_at_game_start": all(snapshot.step == 0 for snapshot in starts),
        "parent_id": origin["id"],
        "parent_iterations": len(metrics),
        "parent_steps": steps,
        # Of the whole chain before this stage.
        "frames_before": steps * spec.frames_per_step
        + (origin.get("memento") or {}).get("frames_before", 0),
        "parent_score": origin.get("score", final_score(metrics)),
    }
    return Inheritance(starts, weights, summary)


def _copy_weights(parent: Checkpoint, child: Setup) -> Tree:
    arrays = parent.arrays()
    weights = arrange(arrays, child.weights, parent.path, may_add=True)
    if added := by_name({"agent": {"params": weights["agent"].params}}).keys() - arrays.keys():
        layers = {".".join(name.split(".")[3:-1]) for name in added}
        say(f"The parent lacks these layers, which start anew: {', '.join(sorted(layers))}.")
    return weights


def _select(
    memento: Memento, candidates: list[Snapshot], parent: Parent, child: Setup
) -> list[Snapshot]:
    @functools.cache
    def frozen_parent() -> PolicyFactory:
        if not isinstance(parent, StoredRun):
            raise UserError("These Memento.start_states play the parent, which is not stored.")
        with parent.restored() as (setup, _):
            setup.agent.trace_within(parent.config().active)
            return setup.agent.policy

    def play(snapshot: Snapshot, num_episodes: int, max_steps: int) -> list[Episode]:
        lane = dataclasses.replace(child.lane, max_episode_steps=max_steps)
        seed = child.seed(Stream.START_STATES, 1)
        # A few short episodes would not repay the start of workers.
        with EnvPool(lane, num_episodes, num_workers=0) as envs:
            return play_episodes(envs, frozen_parent(), seed, [snapshot], num_episodes)

    choice = memento.start_states or ("all" if child.game.spec.suite == "procgen" else "sampled")
    select = SELECTORS[choice] if isinstance(choice, str) else choice
    chosen = list(select(candidates, np.random.default_rng(child.seed(Stream.START_STATES)), play))
    if not chosen or not all(isinstance(snapshot, Snapshot) for snapshot in chosen):
        raise UserError("Memento.start_states must return a list of one or more snapshots.")
    return chosen
