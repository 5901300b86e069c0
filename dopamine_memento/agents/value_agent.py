"""The value agent: epsilon-greedy acting, replay, and the cadence of updates."""

import bisect
import dataclasses
from collections.abc import Callable, Sequence

import jax
import numpy as np

from dopamine_memento import devices
from dopamine_memento.agents.averages import Averages
from dopamine_memento.agents.frozen import FrozenProblem, Sources
from dopamine_memento.agents.value_learner import PASSES, ValueLearner, ValueWeights
from dopamine_memento.interfaces import Policy, State, Step, Tree
from dopamine_memento.replay.buffer import ReplayBuffer
from dopamine_memento.replay.ring import StepRing


@dataclasses.dataclass(frozen=True)
class Cadence:
    """When to learn. Steps are agent steps, summed over all lanes."""

    warm_up_steps: int
    update_period_steps: int
    target_period_steps: int
    block_updates: int

    def updates_due(self, steps: int) -> int:
        return max(0, steps - self.warm_up_steps) // self.update_period_steps

    def target_copies_due(self, updates: int) -> int:
        steps = self.warm_up_steps + updates * self.update_period_steps
        return steps // self.target_period_steps

    def target_age(self, updates: int) -> int:
        """The updates since the target network was last copied."""
        copies = self.target_copies_due(updates)
        edges = range(0, updates + 1, self.block_updates)
        return updates - edges[bisect.bisect_left(edges, copies, key=self.target_copies_due)]


def compile_updates(learner: ValueLearner) -> devices.Update:
    """`(weights, mirror, (transitions, importance, noise))` to weights, `(losses, statistics)`."""

    def prepare(weights: ValueWeights, mirror: Tree, item: Tree) -> Tree:
        transitions, importance, noise = item
        return learner.examples(weights, mirror, transitions, noise), importance

    def update(weights: ValueWeights, mirror: Tree, prepared: Tree) -> Tree:
        return learner.update(weights, mirror, *prepared)

    return devices.compile_block(update, prepare, ahead=not learner.targets_follow_online)


class ValueAgent:
    """An `Agent`. A block of updates runs while the lanes move; its losses come a block late."""

    def __init__(
        self,
        learner: ValueLearner,
        replay: ReplayBuffer,
        cadence: Cadence,
        stack_size: int,
        epsilon_at: Callable[[int], float],
        epsilon_eval: float,
        rng: np.random.Generator,
    ) -> None:
        self.learner = learner
        self.replay = replay
        self.stack_size = stack_size
        self.weights: ValueWeights = devices.initialise(learner.init, rng, stack_size)
        first_block_steps = cadence.block_updates * cadence.update_period_steps
        self.first_update = (
            cadence.warm_up_steps + first_block_steps,
            "min_replay_history or update_period",
        )
        self.updates = 0
        self._cadence = cadence
        self._epsilon_at = epsilon_at
        self._epsilon_eval = epsilon_eval
        self._rng = rng
        self._steps = 0
        self._averages = Averages()
        self._in_flight: tuple[np.ndarray, Tree] | None = None
        self._unreported: Sequence[np.ndarray] | None = None
        self._update_block = compile_updates(learner)
        self._choose = jax.jit(learner.choose)

    @property
    def experience(self) -> StepRing:
        return self.replay.ring

    @property
    def experience_steps(self) -> int:
        return self.replay.num_slots

    def allocate(self, num_start_states: int) -> None:
        self.replay.allocate(num_start_states)

    def observe(self, step: Step, rewards: np.ndarray) -> None:
        self.replay.add(step, rewards)
        self._steps += int(np.count_nonzero(~step.is_first))
        if self._cadence.block_updates == 1:
            # Dopamine's order: store, learn, set the priorities, and only then act.
            self.learn()
            self._report_losses()

    def act(self, step: Step) -> np.ndarray:
        epsilon = self._epsilon_at(self._steps)
        noise = self._draw_noise(len(step.observation))
        return self._epsilon_greedy(self.weights.online, step, epsilon, self._rng, noise)

    def learn(self) -> None:
        cadence = self._cadence
        due = cadence.updates_due(self._steps)
        while due - self.updates >= cadence.block_updates and self.replay.can_sample:
            self._report_losses()
            ids, importance = self.replay.sample(cadence.block_updates)
            noise = self._draw_noise(len(ids), len(PASSES))
            batches = (self.replay.transitions(ids), importance, noise)
            mirror = self.replay.ring.frames.mirror
            self.weights, outputs = self._update_block(self.weights, mirror, batches)
            self._in_flight = (ids, outputs)
            copies = cadence.target_copies_due(self.updates)
            self.updates += cadence.block_updates
            if cadence.target_copies_due(self.updates) > copies:
                self.weights = self.weights._replace(target=devices.copy(self.weights.online))

    def pop_summary(self) -> State:
        self._fetch_losses()
        epsilon = float(self._epsilon_at(self._steps))
        return self._averages.pop() | {"epsilon": epsilon, "sampling": self.replay.pop_sampling()}

    def frozen_problem(self, sources: Sources) -> FrozenProblem:
        """The replay's transitions, with targets from the target network as it stands."""
        weights, replay = self.weights, self.replay
        if ring := sources.dataset():
            ids = ring.transition_ids(ring.rows[:-1])
        else:
            sources.restore_replay()
            ring, ids = replay.ring, replay.transition_ids()
        examples = jax.jit(self.learner.examples)
        return FrozenProblem(
            ring=ring,
            ids=ids,
            examples=lambda ids: examples(
                weights, ring.frames.mirror, replay.transitions(ids, ring)
            ),
            losses=self.learner.excess_losses,
            params=weights.online,
            optimizer=self.learner.optimizer,
            optimizer_state=weights.optimizer,
            notes={
                "source": "replay",
                "target_age_updates": self._cadence.target_age(sources.updates),
            },
        )

    def policy(self, seed: Sequence[int]) -> Policy:
        params, rng = devices.copy(self.weights.online), np.random.default_rng(seed)
        return lambda step: self._epsilon_greedy(params, step, self._epsilon_eval, rng, None)

    def get_state(self) -> State:
        self._fetch_losses()
        return {
            "steps": self._steps,
            "updates": self.updates,
            "rng": self._rng.bit_generator.state,
            "averages": self._averages.get_state(),
            "unreported": self._unreported,
            "replay": self.replay.get_state(),
        }

    def set_state(self, state: State) -> None:
        self._steps = state["steps"]
        self.updates = state["updates"]
        self._rng.bit_generator.state = state["rng"]
        self._averages.set_state(state["averages"])
        self._in_flight, self._unreported = None, state["unreported"]
        self.replay.set_state(state["replay"])

    def _draw_noise(self, *shape: int) -> np.ndarray | None:
        return devices.draw_seeds(self._rng, *shape) if self.learner.draws_noise else None

    def _epsilon_greedy(
        self, params: Tree, step: Step, epsilon: float, rng: np.random.Generator, noise: Tree
    ) -> np.ndarray:
        num_lanes = len(step.observation)
        explores = rng.random(num_lanes) < epsilon
        random_actions = rng.integers(self.learner.spec.num_actions, size=num_lanes)
        if explores.all():
            return random_actions
        return np.where(explores, random_actions, self._choose(params, step.observation, noise))

    def _fetch_losses(self) -> None:
        """Waits for the block in flight. Replay hears nothing yet, so saving changes no run."""
        if self._in_flight is not None:
            ids, (losses, statistics) = jax.device_get(self._in_flight)
            self._averages.add(statistics)
            self._in_flight, self._unreported = None, (ids, losses)

    def _report_losses(self) -> None:
        self._fetch_losses()
        if self._unreported is not None:
            self.replay.report_losses(*self._unreported)
            self._unreported = None
