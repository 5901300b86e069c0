"""Keeps the plateau states of a run's latest episodes, so that any run can be a parent."""

import collections
from collections.abc import Sequence
from pathlib import Path

from dopamine_memento.envs import snapshots
from dopamine_memento.interfaces import Episode, Snapshot, State

CHECKPOINT_PART = "plateaus"
_KEPT_EPISODES = 100


def highest(candidates: Sequence[Snapshot]) -> Snapshot:
    """Of equals, the latest episode's."""
    return max(reversed(candidates), key=lambda snapshot: snapshot.score)


def from_state(state: State) -> list[Snapshot]:
    return [Snapshot(**fields) for fields in state["snapshots"]]


class PlateauTracker:
    """A `Tracker`. It also keeps the highest of its plateaus in a snapshot file."""

    def __init__(self, best_path: Path) -> None:
        self._best_path = best_path
        self._plateaus: collections.deque[Snapshot] = collections.deque(maxlen=_KEPT_EPISODES)

    def track(self, episodes: Sequence[Episode]) -> None:
        self._plateaus.extend(episode.plateau for episode in episodes if episode.plateau)

    def end_iteration(self) -> None:
        if self._plateaus:
            snapshots.save(highest(self._plateaus), self._best_path)

    def get_state(self) -> State:
        return {"snapshots": [snapshots.to_state(snapshot) for snapshot in self._plateaus]}

    def set_state(self, state: State) -> None:
        self._plateaus = collections.deque(from_state(state), maxlen=_KEPT_EPISODES)
