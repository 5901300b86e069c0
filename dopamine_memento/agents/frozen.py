"""An agent's value learning with its targets held still: a supervised problem."""

import dataclasses
from collections.abc import Callable
from typing import Protocol

import jax
import numpy as np
import optax

from dopamine_memento.interfaces import State, Tree
from dopamine_memento.replay.ring import StepRing


@dataclasses.dataclass(frozen=True)
class FrozenProblem:
    ring: StepRing
    ids: np.ndarray  # Of the ring's usable transitions.
    # From ids to a named tuple of per-example arrays, with their frames as its `observation`.
    examples: Callable[[np.ndarray], Tree]
    # From `(params, mirror, examples)` to a loss per example, which is zero at a perfect fit.
    losses: Callable[[Tree, Tree, Tree], jax.Array]
    params: Tree
    optimizer: optax.GradientTransformation
    optimizer_state: optax.OptState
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
