"""An agent's value learning with its targets held still: a supervised problem."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from dopamine_memento.interfaces import State, Tree
from dopamine_memento.replay.ring import StepRing


class FrozenProblem(NamedTuple):
    ring: StepRing
    ids: np.ndarray  # Of the ring's usable transitions.
    examples: Callable[[np.ndarray], Tree]  # From ids to a batch for the agent's `losses`.
    notes: State  # For the record of the measurement.


class Sources(Protocol):
    """Where an agent that has only its weights can get experience."""

    @property
    def updates(self) -> int:
        """How many the agent had made."""

    def dataset(self) -> StepRing | None:
        """The episodes that the user chose in place of the agent's own, if any."""

    def restore_replay(self) -> None:
        """Gives the agent the rest of its checkpoint."""

    def play(self) -> StepRing:
        """Fresh experience from the frozen policy, where its training episodes would be."""
