"""The replay buffer: a ring of steps, read as n-step transitions through a sampler."""

import math
from typing import Annotated

import gin
import numpy as np
from annotated_types import Ge, Le

from dopamine_memento.interfaces import BatchSize, EnvSpec, State, Step
from dopamine_memento.replay.ring import StepRing, Transitions
from dopamine_memento.replay.samplers import SamplerFactory
from dopamine_memento.replay.tally import ScoreTally


@gin.configurable(allowlist=["max_capacity", "batch_size", "frames_on_device"])
class ReplayBuffer:
    """Samples from the newest `max_capacity` steps, rounded up to whole rounds.

    A step can be sampled once `horizon` more rounds have come in. An episode's final frame takes
    a slot, but is never sampled.
    """

    ring: StepRing

    def __init__(
        self,
        spec: EnvSpec,
        stack_size: int,
        num_lanes: int,
        horizon: int,
        gamma: float,
        create_sampler: SamplerFactory,
        rng: np.random.Generator,
        max_capacity: Annotated[int, Ge(1), Le(500_000_000)] = 1_000_000,
        batch_size: BatchSize = 32,
        frames_on_device: bool | None = None,
    ) -> None:
        self.batch_size = batch_size
        self._spec = spec
        self._stack_size = stack_size
        self._num_lanes = num_lanes
        self._horizon = horizon
        self._gamma = gamma
        self._frames_on_device = frames_on_device
        self._sampled_rows = math.ceil(max_capacity / num_lanes)
        self._num_rows = self._sampled_rows + horizon + stack_size - 1
        self._sampled = ScoreTally()
        self.num_slots = self._num_rows * num_lanes
        self.sampler = create_sampler(self.num_slots, rng)
        self.sampler.check_capacity(max_capacity)

    def allocate(self, num_start_states: int = 0) -> None:
        self.ring = StepRing(
            self._spec,
            self._stack_size,
            self._num_lanes,
            self._num_rows,
            num_start_states,
            self._frames_on_device,
            sized_by="ReplayBuffer.max_capacity",
        )

    @property
    def can_sample(self) -> bool:
        return self.sampler.masses.total > 0

    def add(self, step: Step, learning_rewards: np.ndarray) -> None:
        ring = self.ring
        ring.add(step, learning_rewards)
        window = self._window()
        if not window:
            return
        ids = ring.ids(window[-1:])
        masses = ring.leads_on(ids) * self.sampler.new_mass()
        if window.start > 0:
            expired = ring.ids(range(window.start - 1, window.start))
            ids, masses = np.append(ids, expired), np.append(masses, np.zeros(len(expired)))
        self.sampler.masses.set(ids % ring.num_slots, masses)

    def transition_ids(self) -> np.ndarray:
        """Every transition that can be sampled, oldest first."""
        return self.ring.transition_ids(self._window())

    def sample(self, num_batches: int) -> tuple[np.ndarray, np.ndarray]:
        """Ids of transitions, and the weights of their losses: both [num_batches, batch_size]."""
        slots, weights = self.sampler.sample(num_batches, self.batch_size)
        oldest = self._window().start * self._num_lanes
        ids = oldest + (slots - oldest) % self.ring.num_slots
        self._sampled.add(self.ring.read("score", ids))
        return ids, weights

    def pop_sampling(self) -> State:
        """By score: the transitions sampled since the last call, and those stored now."""
        stored = ScoreTally()
        stored.add(self.ring.read("score", self.transition_ids()))
        sampled, self._sampled = self._sampled, ScoreTally()
        return {"sampled": sampled.pairs(), "stored": stored.pairs()}

    def transitions(self, ids: np.ndarray, ring: StepRing | None = None) -> Transitions:
        """With this buffer's horizon and discount, from its own ring or another."""
        return (ring or self.ring).transitions(ids, self._horizon, self._gamma)

    def report_losses(self, ids: np.ndarray, losses: np.ndarray) -> None:
        """Losses come late, so those of transitions that have left the buffer are dropped."""
        held = ids >= self._window().start * self._num_lanes
        self.sampler.update(ids[held] % self.ring.num_slots, losses[held])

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
