"""What agents with a replay share: the cadence of acting and of updates."""

import abc
import bisect
import collections
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from typing import Annotated, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from annotated_types import Ge, Le

from dopamine_memento import devices
from dopamine_memento.agents.agent import Agent, Weights
from dopamine_memento.agents.exploration import GREEDY, EpsilonGreedyAgent
from dopamine_memento.agents.race import Race
from dopamine_memento.interfaces import Count, CountOrZero, Fraction, State, Step, Tree
from dopamine_memento.losses.terms import LossTerm
from dopamine_memento.messages import UserError, ignore
from dopamine_memento.networks.inputs import Inputs, Outputs
from dopamine_memento.replay import samplers
from dopamine_memento.replay.buffer import ReplayBuffer
from dopamine_memento.replay.compiling import Update, compile_block, compile_on_batch
from dopamine_memento.replay.ring import StepRing, Transitions

ReplayScheme = Literal["uniform", "prioritized"] | samplers.SamplerFactory


class _Results(NamedTuple):
    """Of a block of updates, which may still be running."""

    ids: np.ndarray
    losses: Tree
    statistics: State


@dataclasses.dataclass(eq=False)
class ReplayAgent(EpsilonGreedyAgent):
    """A block of updates runs while the lanes move, and its losses reach replay a block late.

    Its `update` also returns each example's loss.

    Args:
        gamma: The discount.
        update_horizon: The n of n-step returns.
        min_replay_history: The steps before the first update.
        update_period: The steps between updates.
        target_update_period: The steps between copies of the network to the target network.
        replay_scheme: 'uniform', 'prioritized', or a @subclass of `UniformSampler`.
        block_updates: The updates that run together; by default, those that a round earns.
        acting_rounds: For so many rounds, the lanes act with one copy of the weights. Above 1,
            the learner need not wait for them, and losses reach replay two blocks late.
    """

    gamma: Fraction = 0.99
    update_horizon: Annotated[int, Ge(1), Le(1000)] = 1
    min_replay_history: CountOrZero = 20_000
    update_period: Count = 4
    target_update_period: Count = 8_000
    replay_scheme: ReplayScheme = "uniform"
    block_updates: Count | None = None
    acting_rounds: Count = 1

    draws_noise = False  # Whether training needs `inputs.noise` and `batch.seed`.
    targets_follow_online = True  # If not, a whole block's targets can be computed ahead.

    def __post_init__(self) -> None:
        name, lanes = type(self).__name__, self.run.num_lanes
        per_copy = max(1, self.target_update_period // self.update_period)
        self._block = self.block_updates or min(max(1, lanes // self.update_period), per_copy)
        if self._block > per_copy:
            raise UserError(
                f"{name}.block_updates ({self._block}) exceeds the {per_copy} updates in a "
                "target_update_period."
            )
        if self._block == 1 and self.acting_rounds > 1:
            ignore(name, "acting_rounds", because="a block holds a single update")
        self._holds_weights = self.acting_rounds > 1 and self._block > 1
        self.rng, replay_rng = self.rng.spawn(2)
        super().__post_init__()
        sampler = samplers.BY_NAME.get(self.replay_scheme, self.replay_scheme)
        self.replay = ReplayBuffer(
            self.layout,
            lanes,
            self.update_horizon,
            sampler,
            replay_rng,
            samples_ahead=self._holds_weights,
        )
        self.experience_steps = self.replay.num_slots
        self.examples_per_update = self.replay.batch_size
        self._targets = compile_on_batch(self.targets)
        first_steps = self.min_replay_history + self._block * self.update_period
        self.first_update = first_steps, "min_replay_history or update_period"
        self._sampled: list[tuple[np.ndarray, Transitions]] = []
        self._unreported: collections.deque[_Results] = collections.deque()
        self._held_params: Tree = None
        # A subclass's own `learn` or `observe` might notice which of them launched a block.
        is_own = (type(self).learn, type(self).observe) == (ReplayAgent.learn, ReplayAgent.observe)
        self._race = Race() if self._holds_weights and is_own else None
        self._noise: np.ndarray | None = None  # With which the newest step is acted on.
        self._outputs: Outputs | None = None  # For that step, if they were begun ahead.

    @functools.cached_property
    def update_block(self) -> Update:
        rewrites = any(type(term).rewrite is not LossTerm.rewrite for term in self.loss_terms)
        ahead = None if self.targets_follow_online or rewrites else self.targets
        return compile_block(self.update, ahead)

    @abc.abstractmethod
    def targets(self, weights: Weights, batch: Transitions) -> jax.Array: ...

    def init(self, key: jax.Array) -> Weights:
        weights = super().init(key)
        return weights._replace(target=jax.tree.map(jnp.copy, weights.params))

    @property
    def warmup_steps(self) -> int:
        return self.min_replay_history

    def updates_in(self, steps: int) -> int:
        return max(0, steps - self.min_replay_history) // self.update_period

    def allocate(self) -> None:
        self.experience = self.replay.allocate()

    def select_actions(self, step: Step) -> Iterator[np.ndarray]:
        if not self._holds_weights:
            self._draw_noise()
        drawn = self.draw_for_training()
        if GREEDY not in drawn and not self.layout.extras:
            yield drawn
        else:
            yield self.choose(self._outputs or self._act_on(step), drawn)

    def learn(self) -> None:
        if self._holds_weights and self.experience.rows.stop % self.acting_rounds == 0:
            self._hold_weights()  # For the next step, and before either launch.
        while self.updates_in(self.steps) - self.updates >= self._block * (1 + len(self._sampled)):
            if not self.replay.can_sample:
                break
            self._report_losses(blocks_left=int(self._holds_weights))
            self._sampled.append(self._sample_block())
            if not self._holds_weights:
                self._launch_blocks()
        # A device works in order. A block that is launched now delays the next actions, unless it
        # ends while the lanes move. Otherwise `observe` launches it, while they stand still.
        if self._race and self.updates and self._race.next_way(time.perf_counter()):
            self._launch_blocks()

    def observe(self, step: Step, rewards: np.ndarray) -> None:
        self.replay.add(step, rewards, self._extras)
        self.count_steps(step)
        if self._holds_weights:
            if self.experience.rows.stop == 1:  # No `learn` comes before the first step.
                self._hold_weights()
            self._draw_noise()
            # Until updates begin, actions have nothing to get ahead of, and may all be random.
            self._outputs = self._act_on(step) if self.updates else None
            self._launch_blocks()
        elif self._block == 1:
            # Dopamine's order: store, learn, set the priorities, and only then act.
            self.learn()
            self._report_losses()

    def target_age(self, updates: int) -> int:
        """The updates since the target network was last copied."""
        edges, copies = range(0, updates + 1, self._block), self._target_copies(updates)
        return updates - edges[bisect.bisect_left(edges, copies, key=self._target_copies)]

    def frozen_examples(self, ring: StepRing) -> Callable[[np.ndarray], Tree]:
        """The targets come from the target network as it stands."""

        def examples(ids: np.ndarray) -> Tree:
            batch: Tree = ring.transitions(ids, self.update_horizon, self.gamma)
            return batch._replace(target=self._targets(self.weights, batch), next_observation=None)

        return examples

    def training_batch(
        self, examples: Tree, ring: StepRing, ids: np.ndarray, rng: np.random.Generator
    ) -> Transitions:
        batch = ring.transitions(ids, self.update_horizon, self.gamma)
        return batch._replace(seed=self._draw_seeds(rng))

    def pop_summary(self) -> State:
        self._fetch_losses()
        return super().pop_summary() | {"sampling": self.replay.pop_sampling()}

    def get_state(self) -> State:
        self._fetch_losses()
        return super().get_state() | {
            "averages": self.averages.get_state(),
            "unreported": [array for block in self._unreported for array in block[:2]],
            "acting": jax.device_get([self._held_params, self._noise]),
            "replay": self.replay.get_state(),
        }

    def set_state(self, state: State) -> None:
        super().set_state(state)
        arrays = state["unreported"] or []
        pairs = zip(arrays[::2], arrays[1::2], strict=True)
        self._unreported = collections.deque(_Results(ids, losses, {}) for ids, losses in pairs)
        held, self._noise = state.get("acting", (None, None))
        self._held_params, self._outputs = jax.device_put(held), None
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
            self.replay.take_masses(parent.replay)

        own = self.replay.sampler.rng.bit_generator.state
        super().take_over(parent, restore if self.stores_like(parent) else refill)
        self.replay.sampler.rng.bit_generator.state = own
        if self._holds_weights:  # The parent's copy may be of another network.
            self._hold_weights()
            self._draw_noise()
        cadences = {(x.min_replay_history, x.update_period, x._block) for x in (self, parent)}
        if len(cadences) > 1:  # The parent's steps earn no updates at the new rate.
            self.updates = self.updates_in(self.steps) // self._block * self._block

    def _target_copies(self, updates: int) -> int:
        return (self.min_replay_history + updates * self.update_period) // self.target_update_period

    def _hold_weights(self) -> None:
        self._held_params = devices.copy(self.weights.params)

    def _draw_noise(self) -> None:
        self._noise = devices.draw_seeds(self.rng, self.run.num_lanes) if self.draws_noise else None

    def _act_on(self, step: Step) -> Outputs:
        ring, params = self.experience, self._held_params if self._holds_weights else None
        inputs = Inputs.of(step) if ring.frames.mirror is None else ring.newest_inputs()
        outputs = self._act(params or self.weights.params, inputs._replace(noise=self._noise))
        self._extras = {name: outputs[name] for name in self.layout.extras}
        outputs["action"].copy_to_host_async()
        return outputs

    def _sample_block(self) -> tuple[np.ndarray, Transitions]:
        ids, importance = self.replay.sample(self._block)
        return ids, self.experience.transitions(ids, self.update_horizon, self.gamma)._replace(
            importance=importance, seed=self._draw_seeds(self.rng, len(ids))
        )

    def _draw_seeds(self, rng: np.random.Generator, *shape: int) -> np.ndarray | None:
        return devices.draw_seeds(rng, *shape, 3) if self.draws_noise or self.loss_terms else None

    def _launch_blocks(self) -> None:
        while self._sampled:
            ids, batches = self._sampled.pop(0)
            self.weights, results = self.update_block(self.weights, batches, self.term_states)
            self._unreported.append(_Results(ids, *jax.copy_to_host_async(results)))
            self.updates += self._block
            if self._target_copies(self.updates) > self._target_copies(self.updates - self._block):
                self.weights = self.weights._replace(target=devices.copy(self.weights.params))

    def _fetched(self, block: _Results) -> _Results:
        self.averages.add({name: np.asarray(x) for name, x in block.statistics.items()})
        return _Results(block.ids, np.asarray(block.losses), {})

    def _fetch_losses(self) -> None:
        """Waits for all blocks. Replay hears nothing yet, so saving changes no run."""
        self._unreported = collections.deque(map(self._fetched, self._unreported))

    def _report_losses(self, blocks_left: int = 0) -> None:
        while len(self._unreported) > blocks_left:
            self.replay.report_losses(*self._fetched(self._unreported.popleft())[:2])
