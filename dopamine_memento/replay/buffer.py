"""The replay buffer: a ring of steps, and a sampler that picks among them."""

import functools
import math
from typing import Annotated, Self

import gin
import numpy as np
from annotated_types import Ge, Le

from dopamine_memento.interfaces import BatchSize, State, Step
from dopamine_memento.replay.ring import StepLayout, StepRing
from dopamine_memento.replay.samplers import SamplerFactory
from dopamine_memento.replay.tally import ScoreTally


@gin.configurable(allowlist=["max_capacity", "batch_size", "frames_on_device"])
class ReplayBuffer:
    """Samples from the newest `max_capacity` steps, rounded up to whole rounds.

    A step can be sampled once `horizon` more rounds have come in. An episode's final frame takes
    a slot, but is never sampled.

    Args:
        max_capacity: The steps that can be sampled.
        batch_size: The transitions in an update.
        frames_on_device: Whether the accelerator keeps the frames too; by default, if they fit.
    """

    def __init__(
        self,
        layout: StepLayout,
        num_lanes: int,
        horizon: int,
        create_sampler: SamplerFactory,
        rng: np.random.Generator,
        max_capacity: Annotated[int, Ge(1), Le(500_000_000)] = 1_000_000,
        batch_size: BatchSize = 32,
        frames_on_device: bool | None = None,
        samples_ahead: bool = False,
    ) -> None:
        self.batch_size = batch_size
        self._horizon = horizon
        self._sampled_rows = math.ceil(max_capacity / num_lanes)
        # A batch that is sampled ahead must outlast one more round.
        num_rows = self._sampled_rows + horizon + layout.stack_size - 1 + samples_ahead
        self._create_ring = functools.partial(
            StepRing, layout, num_lanes, num_rows, frames_on_device, "ReplayBuffer.max_capacity"
        )
        self._sampled = ScoreTally()
        self.num_slots = num_rows * num_lanes
        self.sampler = create_sampler(self.num_slots, rng)
        self.sampler.check_capacity(max_capacity)

    def allocate(self) -> StepRing:
        self.ring = self.sampler.stored_steps = self._create_ring()
        return self.ring

    @property
    def can_sample(self) -> bool:
        return self.sampler.masses.total > 0

    def add(self, step: Step, learning_rewards: np.ndarray, extras: State | None = None) -> None:
        ring = self.ring
        ring.add(step, learning_rewards, extras)
        window = self._window()
        if not window:
            return
        slots, masses = ring.ids(window[-1:]) % ring.num_slots, self.sampler.masses
        masses.set(slots, ring.has_action(slots) * self.sampler.new_masses(slots))
        if window.start > 0:
            masses.set(ring.ids(range(window.start - 1, window.start)) % ring.num_slots, 0.0)

    def transition_ids(self) -> np.ndarray:
        """Every transition that can be sampled, oldest first."""
        return self.ring.transition_ids(self._window())

    def sample(self, num_batches: int) -> tuple[np.ndarray, np.ndarray]:
        """Ids of transitions, and the weights of their losses: both [num_batches, batch_size]."""
        slots, weights = self.sampler.sample(num_batches, self.batch_size)
        oldest = self._window().start * self.ring.num_lanes
        ids = oldest + (slots - oldest) % self.ring.num_slots
        self._sampled.add(self.ring.read("context", ids))
        return ids, weights

    def pop_sampling(self) -> State:
        """By context: the transitions sampled since the last call, and those stored now."""
        stored = ScoreTally()
        stored.add(self.ring.read("context", self.transition_ids()))
        sampled, self._sampled = self._sampled, ScoreTally()
        return {"sampled": sampled.pairs(), "stored": stored.pairs()}

    def report_losses(self, ids: np.ndarray, losses: np.ndarray) -> None:
        """Losses come late, so those of transitions that have left the buffer are dropped."""
        held = ids >= self._window().start * self.ring.num_lanes
        self.sampler.update(ids[held] % self.ring.num_slots, losses[held])

    def take_masses(self, other: Self) -> None:
        """Call it once the other's steps have been added again."""
        if (other._horizon, type(other.sampler)) != (self._horizon, type(self.sampler)):
            return
        ids, masses = self.transition_ids(), self.sampler.masses.leaves.copy()
        theirs = ids + (other.ring.rows.stop - self.ring.rows.stop) * self.ring.num_lanes
        held = theirs >= other._window().start * self.ring.num_lanes
        state = other.sampler.get_state()
        masses[ids[held] % self.num_slots] = state["masses"][theirs[held] % other.num_slots]
        self.sampler.set_state(state | {"masses": masses, "own": self.sampler.state})

    def get_state(self) -> State:
        return {
            "ring": self.ring.get_state(),
            "sampler": self.sampler.get_state(),
            "sampled": self._sampled.pairs(),
        }

    def set_state(self, state: State) -> None:
        self.ring.set_state(state["ring"])
        self.sampler.set_state(state["sampler"])
        self._sampled = ScoreTally(state["sampled"])

    def _window(self) -> range:
        stop = max(0, self.ring.rows.stop - self._horizon)
        return range(max(0, stop - self._sampled_rows), stop)
