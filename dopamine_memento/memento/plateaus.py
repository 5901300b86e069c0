"""Keeps the plateau states of a run's latest episodes, so that any run can be a parent."""

from collections.abc import Sequence
from typing import Any

from dopamine_memento.interfaces import Episode, Snapshot, State
from dopamine_memento.store import snapshots
from dopamine_memento.training.hooks import Hook

CHECKPOINT_PART = "plateaus"
KEPT_EPISODES = 100


def highest(candidates: Sequence[Snapshot]) -> Snapshot:
    """By context, which is the score by default. Of equals, the latest episode's."""
    return max(reversed(candidates), key=lambda snapshot: snapshot.context)


def from_state(state: State) -> list[Snapshot]:
    return [Snapshot(**fields) for fields in state["snapshots"]]


class PlateauKeeper(Hook):
    """It also keeps the highest of its plateaus in a snapshot file."""

    def __init__(self) -> None:
        self.state = {"snapshots": []}

    def after_round(self, run: Any, episodes: Sequence[Episode]) -> None:
        if new := [vars(episode.plateau) for episode in episodes if not episode.added_start]:
            self.state["snapshots"] = [*self.state["snapshots"], *new][-KEPT_EPISODES:]

    def after_iteration(self, run: Any, metrics: State) -> None:
        if kept := from_state(self.state):
            snapshots.save(highest(kept), run.directory.best_plateau)
