"""What agents with a replay share: epsilon-greedy acting, and the cadence of updates."""

import abc
import bisect
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Annotated, Literal, Self

import gin
import jax
import jax.numpy as jnp
import numpy as np
from annotated_types import Ge, Le

from dopamine_memento import devices
from dopamine_memento.agents.agent import Agent, Weights
from dopamine_memento.interfaces import Count, CountOrZero, Fraction, State, Step, Tree
from dopamine_memento.losses.terms import LossTerm
from dopamine_memento.messages import UserError, ignore
from dopamine_memento.networks.inputs import Inputs, Outputs
from dopamine_memento.replay import samplers
from dopamine_memento.replay.buffer import ReplayBuffer
from dopamine_memento.replay.compiling import Update, compile_block, compile_on_batch
from dopamine_memento.replay.ring import StepRing, Transitions

ReplayScheme = Literal["uniform", "prioritized"] | samplers.SamplerFactory
_GREEDY = -1


@gin.configurable(module="dqn_agent")
def linearly_decaying_epsilon(
    decay_period: int, step: int, warmup_steps: int, epsilon: float
) -> float:
    """1 during the warm-up, then a straight line down to `epsilon`."""
    remaining = (warmup_steps + decay_period - step) / decay_period
    return epsilon + (1 - epsilon) * min(max(remaining, 0.0), 1.0)


@gin.configurable(module="dqn_agent")
def identity_epsilon(decay_period: int, step: int, warmup_steps: int, epsilon: float) -> float:
    return epsilon


@dataclasses.dataclass(eq=False)
class ReplayAgent(Agent):
    """A block of updates runs while the lanes move, and its losses reach replay a block late.

    Its `act` names an `action`, and its `update` also returns each example's loss. Steps are
    agent steps, summed over all lanes.

    Args:
        gamma: The discount.
        update_horizon: The n of n-step returns.
        min_replay_history: The steps before the first update.
        update_period: The steps between updates.
        target_update_period: The steps between copies of the network to the target network.
        epsilon_fn: Epsilon in training, from `(decay_period, step, warmup_steps, epsilon)`.
        epsilon_train: Where epsilon ends.
        epsilon_eval: Epsilon in evaluation.
        epsilon_decay_period: The steps over which epsilon falls, after `min_replay_history`.
        replay_scheme: 'uniform', 'prioritized', or a @subclass of `UniformSampler`.
        block_updates: The updates that run together; by default, those that a round earns.
    """

    gamma: Fraction = 0.99
    update_horizon: Annotated[int, Ge(1), Le(1000)] = 1
    min_replay_history: CountOrZero = 20_000
    update_period: Count = 4
    target_update_period: Count = 8_000
    epsilon_fn: Callable[[int, int, int, float], float] = linearly_decaying_epsilon
    epsilon_train: Fraction = 0.01
    epsilon_eval: Fraction = 0.001
    epsilon_decay_period: Count = 250_000
    replay_scheme: ReplayScheme = "uniform"
    block_updates: Count | None = None

    draws_noise = False  # Whether training needs `inputs.noise` and `batch.seed`.
    targets_follow_online = True  # If not, a whole block's targets can be computed ahead.

    def __post_init__(self) -> None:
        name, lanes = type(self).__name__, self.run.num_lanes
        if self.epsilon_fn is identity_epsilon:
            ignore(name, "epsilon_decay_period", because="epsilon is constant")
            if self.run.skip_exploration:
                raise UserError(
                    "Memento.restart_exploration would have no effect: epsilon is constant."
                )
        per_copy = max(1, self.target_update_period // self.update_period)
        self._block = self.block_updates or min(max(1, lanes // self.update_period), per_copy)
        if self._block > per_copy:
            raise UserError(
                f"{name}.block_updates ({self._block}) exceeds the {per_copy} updates in a "
                "target_update_period."
            )
        self.rng, replay_rng = self.rng.spawn(2)
        super().__post_init__()
        sampler = samplers.BY_NAME.get(self.replay_scheme, self.replay_scheme)
        self.replay = ReplayBuffer(self.layout, lanes, self.update_horizon, sampler, replay_rng)
        self.steps, self.experience_steps = 0, self.replay.num_slots
        first_steps = self.min_replay_history + self._block * self.update_period
        self.first_update = first_steps, "min_replay_history or update_period"
        self._in_flight: tuple[np.ndarray, Tree] | None = None
        self._unreported: Sequence[np.ndarray] | None = None

    @functools.cached_property
    def update_block(self) -> Update:
        rewrites = any(type(term).rewrite is not LossTerm.rewrite for term in self.loss_terms)
        ahead = None if self.targets_follow_online or rewrites else self.targets
        # A convolution's kernel has four axes.
        is_dense = all(leaf.ndim < 4 for leaf in jax.tree.leaves(self.weight_shapes.params))
        return compile_block(self.update, ahead, is_dense)

    @abc.abstractmethod
    def targets(self, weights: Weights, batch: Transitions) -> jax.Array: ...

    def init(self, key: jax.Array) -> Weights:
        weights = super().init(key)
        return weights._replace(target=jax.tree.map(jnp.copy, weights.params))

    @property
    def epsilon(self) -> float:
        schedule = identity_epsilon if self.run.skip_exploration else self.epsilon_fn
        return schedule(
            self.epsilon_decay_period, self.steps, self.min_replay_history, self.epsilon_train
        )

    def draw(
        self, rng: np.random.Generator, num_lanes: int, epsilon: float | None = None
    ) -> np.ndarray:
        explores = rng.random(num_lanes) < (self.epsilon_eval if epsilon is None else epsilon)
        return np.where(explores, rng.integers(self.spec.num_actions, size=num_lanes), _GREEDY)

    def choose(self, outputs: Outputs, drawn: np.ndarray) -> np.ndarray:
        return np.where(drawn == _GREEDY, outputs["action"], drawn)

    def allocate(self) -> None:
        self.experience = self.replay.allocate()

    def select_actions(self, step: Step) -> np.ndarray:
        noise = devices.draw_seeds(self.rng, len(step.is_first)) if self.draws_noise else None
        drawn = self.draw(self.rng, len(step.is_first), self.epsilon)
        if _GREEDY not in drawn and not self.layout.extras:
            return drawn
        return self.choose(self._training_outputs(Inputs.of(step, noise=noise)), drawn)

    def observe(self, step: Step, rewards: np.ndarray) -> None:
        self.replay.add(step, rewards, self._extras)
        self.steps += int(np.count_nonzero(~step.is_first))
        if self._block == 1:
            # Dopamine's order: store, learn, set the priorities, and only then act.
            self.learn()
            self._report_losses()

    def learn(self) -> None:
        while self._updates_due - self.updates >= self._block and self.replay.can_sample:
            self._report_losses()
            ids, importance = self.replay.sample(self._block)
            is_random = self.draws_noise or self.loss_terms
            batches = self.experience.transitions(ids, self.update_horizon, self.gamma)._replace(
                importance=importance,
                seed=devices.draw_seeds(self.rng, len(ids), 3) if is_random else None,
            )
            self.weights, results = self.update_block(self.weights, batches, self.term_states)
            self._in_flight = (ids, results)
            self.updates += self._block
            if self._target_copies(self.updates) > self._target_copies(self.updates - self._block):
                self.weights = self.weights._replace(target=devices.copy(self.weights.params))

    def target_age(self, updates: int) -> int:
        """The updates since the target network was last copied."""
        edges, copies = range(0, updates + 1, self._block), self._target_copies(updates)
        return updates - edges[bisect.bisect_left(edges, copies, key=self._target_copies)]

    def frozen_examples(self, ring: StepRing) -> Callable[[np.ndarray], Tree]:
        """The targets come from the target network as it stands."""
        targets = compile_on_batch(self.targets)

        def examples(ids: np.ndarray) -> Tree:
            batch: Tree = ring.transitions(ids, self.update_horizon, self.gamma)
            return batch._replace(target=targets(self.weights, batch), next_observation=None)

        return examples

    def pop_summary(self) -> State:
        self._fetch_losses()
        own = {"epsilon": float(self.epsilon), "sampling": self.replay.pop_sampling()}
        return super().pop_summary() | own

    def get_state(self) -> State:
        self._fetch_losses()
        return super().get_state() | {
            "steps": self.steps,
            "averages": self.averages.get_state(),
            "unreported": self._unreported,
            "replay": self.replay.get_state(),
        }

    def set_state(self, state: State) -> None:
        super().set_state(state)
        self.steps, self._in_flight, self._unreported = state["steps"], None, state["unreported"]
        self.averages.set_state(state["averages"])
        self.replay.set_state(state["replay"])

    def stores_like(self, other: Self) -> bool:
        ours, theirs = (
            (agent.experience_steps, agent.update_horizon, type(agent.replay.sampler))
            for agent in (self, other)
        )
        return ours == theirs

    def take_over(self, parent: Self, restore: Callable[[Agent], None]) -> None:
        def refill(_: Agent) -> None:
            parent.allocate()
            restore(parent)
            Agent.set_state(self, Agent.get_state(parent))
            self.steps = parent.steps
            for stored in parent.experience.read_again():
                self.replay.add(*stored)

        own = self.replay.sampler.rng.bit_generator.state
        super().take_over(parent, restore if self.stores_like(parent) else refill)
        self.replay.sampler.rng.bit_generator.state = own
        cadences = {(x.min_replay_history, x.update_period, x._block) for x in (self, parent)}
        if len(cadences) > 1:  # The parent's steps earn no updates at the new rate.
            self.updates = self._updates_due // self._block * self._block

    @property
    def _updates_due(self) -> int:
        return max(0, self.steps - self.min_replay_history) // self.update_period

    def _target_copies(self, updates: int) -> int:
        return (self.min_replay_history + updates * self.update_period) // self.target_update_period

    def _fetch_losses(self) -> None:
        """Waits for the block in flight. Replay hears nothing yet, so saving changes no run."""
        if self._in_flight is not None:
            ids, (losses, statistics) = jax.device_get(self._in_flight)
            self.averages.add(statistics)
            self._in_flight, self._unreported = None, (ids, losses)

    def _report_losses(self) -> None:
        self._fetch_losses()
        if self._unreported is not None:
            self.replay.report_losses(*self._unreported)
            self._unreported = None
