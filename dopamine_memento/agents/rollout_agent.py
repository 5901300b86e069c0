"""What on-policy agents share: a rollout from all lanes, and epochs over its minibatches."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import ClassVar

import jax
import numpy as np

from dopamine_memento import devices
from dopamine_memento.agents.agent import Agent
from dopamine_memento.interfaces import IDLE, Count, Fraction, SmallCount, State, Step, Tree
from dopamine_memento.messages import UserError
from dopamine_memento.networks.inputs import Outputs
from dopamine_memento.replay.compiling import compile_block, compile_on_batch
from dopamine_memento.replay.ring import StepRing
from dopamine_memento.replay.rollouts import Minibatch, Rollout, predict_in_order, shuffled_blocks

# An estimate of where the overlap repays a second launch and message.
_LANES_WORTH_HALVING = 512


@dataclasses.dataclass(eq=False)
class RolloutAgent(Agent):
    """It learns before it acts again, so each rollout comes from a single policy.

    Args:
        rollout_steps: The steps of each lane in a rollout.
        minibatch_size: The steps in an update.
        num_epochs: The passes over each rollout.
        gamma: The discount.
        frames_on_device: Whether the accelerator keeps the frames too; by default, if they fit.
    """

    rollout_steps: SmallCount = 256
    minibatch_size: Count = 2048
    num_epochs: Count = 3
    gamma: Fraction = 0.999
    frames_on_device: bool | None = None

    # These outputs of each step are in `recorded`, as [rollout_steps + 1, lanes, ...].
    recorded_outputs: ClassVar[Sequence[str]] = ()

    def __post_init__(self) -> None:
        lanes, steps = self.run.num_lanes, self.rollout_steps
        # A subclass without settings of its own is configured under its base's name.
        name = next(kind for kind in type(self).__mro__ if "__init__" in vars(kind)).__name__
        if self.minibatch_size > steps * lanes:
            raise UserError(
                f"{name}.minibatch_size ({self.minibatch_size}) exceeds a rollout, which is "
                f"{name}.rollout_steps × Runner.num_envs = {steps * lanes} steps."
            )
        super().__post_init__()
        shapes = jax.eval_shape(self.act, self.weight_shapes.params, self.blank_inputs())
        self.recorded = Outputs(
            (name, np.zeros((steps + 1, lanes, *shapes[name].shape[1:]), shapes[name].dtype))
            for name in self.recorded_outputs
        )
        # Of all rollouts that are kept.
        self.value_targets = np.zeros((self.rollouts_kept * steps, lanes), np.float32)
        self.experience_steps = (len(self.value_targets) + self.stack_size) * lanes
        self.examples_per_update = self.minibatch_size
        self.first_update = lanes * steps, "rollout_steps or Runner.num_envs"
        self.noise: np.ndarray | None = None  # Each lane's seed for noisy nets.
        # Now, at the start of the rollout, and at the start of the oldest one that is kept.
        self.memory = self.rollout_memory = self.oldest_memory = self.blank_memory(lanes)
        if (carry := self.first_carry(lanes, self.run.seed)) is not None:
            self._extras = {"carry": carry}
        self.update_block = compile_block(self.update)
        self._predict = compile_on_batch(lambda *given: self._to_record(self.act(*given)))

    @property
    def rollouts_kept(self) -> int:
        return 1

    @abc.abstractmethod
    def compute_targets(self, rollout: Rollout, outputs: Outputs) -> np.ndarray:
        """Value targets of [time, lanes], from recorded outputs that have one more row."""

    def reward_bonus(self, outputs: Outputs) -> np.ndarray | float:
        """Rewards of [time, lanes] that the agent pays itself, from the same outputs."""
        return 0.0

    def with_bonus(self, rollout: Rollout, outputs: Outputs) -> Rollout:
        return rollout._replace(reward=rollout.reward + rollout.acted * self.reward_bonus(outputs))

    def learn_from(self, rows: range) -> None:
        """Learns from the rollout in these rows of `experience`."""
        if (rollout := Rollout.read(self.experience, rows)).acted.any():
            rollout = self.with_bonus(rollout, self.recorded)
            targets = self.compute_targets(rollout, self.recorded).astype(np.float32)
            self.run_epochs(rows, self.num_epochs, action=rollout.action, value_target=targets)

    def run_epochs(
        self,
        rows: range,
        epochs: int,
        update: Callable[[Minibatch], Tree] | None = None,
        **columns: Tree,
    ) -> None:
        """The columns are fields of `Minibatch`. `update` takes a stack of those."""
        if self.rollout_memory is not None:
            columns.setdefault("memories", self.rollout_memory[None])
        ring, size = self.experience, self.minibatch_size
        results = []
        for _ in range(epochs):
            for batches in shuffled_blocks(
                ring, rows, size, self.rng, with_next=self._needs_next_observation, **columns
            ):
                self.weights, statistics = (update or self.run_block)(batches)
                self.updates += len(batches.mask)
                results.append(statistics)
                # The next block is prepared while this one runs, but no more are kept waiting.
                jax.block_until_ready(results[-2:-1])
        for statistics in jax.device_get(results):
            self.averages.add(statistics)

    def run_block(self, batches: Minibatch) -> Tree:
        seeds = devices.draw_seeds(self.rng, len(batches.mask)) if self.loss_terms else None
        return self.update_block(self.weights, batches._replace(seed=seeds), self.term_states)

    def predict_stored(self, ring: StepRing, rows: range, memory: Tree, period: int) -> Outputs:
        """What would be recorded now, with the memory before every `period`-th row."""
        predict = functools.partial(self._predict, self.weights.params)
        return predict_in_order(predict, ring, rows, self.minibatch_size, memory, period)

    def updates_in(self, steps: int) -> int:
        return steps * self.num_epochs // self.minibatch_size

    def allocate(self) -> None:
        lanes = self.run.num_lanes
        sized_by = "Runner.num_envs, rollout_steps or AuxiliaryPhase.period_rollouts"
        self.experience = StepRing(
            self.layout, lanes, self.experience_steps // lanes, self.frames_on_device, sized_by
        )

    def select_actions(self, step: Step) -> Iterator[np.ndarray]:
        drawn, memory = self.draw_for_training(), self.blank_memory(self.run.num_lanes)
        for lanes, outputs in self._record_newest(self.experience.rows[-1] % self.rollout_steps):
            if memory is not None:
                memory[lanes] = outputs.memory
            actions = np.full(self.run.num_lanes, IDLE)
            actions[lanes] = self.choose(outputs, drawn[lanes])
            yield actions
        self.memory = memory

    def observe(self, step: Step, rewards: np.ndarray) -> None:
        ring = self.experience
        ring.add(step, rewards, self._extras)
        if (newest := ring.rows[-1]) == 0 or newest % self.rollout_steps:
            return
        list(self._record_newest(-1))
        self.learn_from(range(newest - self.rollout_steps, newest))
        self.rollout_memory = self.memory
        if newest % len(self.value_targets) == 0:
            self.oldest_memory = self.memory
            ring.forget_before(newest)

    def frozen_examples(self, ring: StepRing) -> Callable[[np.ndarray], Tree]:
        """The targets are those that the agent would give these steps now.

        A recurrent policy's memory before each step is computed once too, and is then an input.
        """
        rollout = Rollout.read(ring, ring.rows[:-1])
        outputs = self.predict_stored(ring, ring.rows, self.blank_memory(ring.num_lanes), period=1)
        rollout = self.with_bonus(rollout, outputs)
        targets = self.compute_targets(rollout, outputs).astype(np.float32)

        def examples(ids: np.ndarray) -> Minibatch:
            where = np.divmod(ids, ring.num_lanes)  # A new ring's ids begin at 0.
            memory = outputs.memory[where] if "memory" in outputs else None
            inputs = ring.inputs(ids)._replace(memory=memory)
            return Minibatch(inputs, targets[where], action=rollout.action[where])

        return examples

    def training_batch(
        self, examples: Minibatch, ring: StepRing, ids: np.ndarray, rng: np.random.Generator
    ) -> Minibatch:
        seed = devices.draw_seeds(rng) if self.loss_terms else None
        if self._needs_next_observation:
            examples = examples._replace(next_observation=ring.inputs(ids + ring.num_lanes))
        return examples._replace(mask=np.ones(len(ids), bool), extras=ring.extras(ids), seed=seed)

    @property
    def parts(self) -> Sequence[Tree]:
        return self.experience, self.averages

    def get_state(self) -> State:
        return super().get_state() | {
            "arrays": [array.copy() for array in (*self.recorded.values(), self.value_targets)],
            "parts": [part.get_state() for part in self.parts],
            "noise": self.noise,
            "memories": [self.memory, self.rollout_memory, self.oldest_memory],
        }

    def set_state(self, state: State) -> None:
        super().set_state(state)
        arrays = (*self.recorded.values(), self.value_targets)
        for array, saved in zip(arrays, state["arrays"], strict=True):
            array[: len(saved)] = saved
        for part, saved in zip(self.parts, state["parts"], strict=True):
            part.set_state(saved)
        self.noise = state.get("noise")
        self.memory, self.rollout_memory, self.oldest_memory = state.get("memories", [None] * 3)

    @property
    def _needs_next_observation(self) -> bool:
        return any(term.needs_next_observation for term in self.loss_terms)

    def _to_record(self, outputs: Outputs) -> Outputs:
        names = (*self.recorded_outputs, "memory", "action")
        return Outputs((name, outputs[name]) for name in names if name in outputs)

    def _record_newest(self, time: int) -> Iterator[tuple[slice, Outputs]]:
        """Of many lanes, every other one comes first, and can move while the rest is computed."""
        inputs = self.experience.newest_inputs()._replace(memory=self.memory, noise=self.noise)
        count = 1 if self.run.num_lanes < _LANES_WORTH_HALVING else 2
        parts = [slice(first, None, count) for first in range(count)]
        begun = [self._act(self.weights.params, jax.tree.map(itemgetter(x), inputs)) for x in parts]
        self._extras = {
            name: np.zeros((self.run.num_lanes, *x.shape), x.dtype)
            for name, x in self.layout.extras.items()
        }
        for lanes, everything in zip(parts, begun, strict=True):
            outputs = jax.device_get(self._to_record(everything))
            for name, array in self.recorded.items():
                array[time, lanes] = outputs[name]
            for name, array in self._extras.items():
                array[lanes] = everything[name]
            yield lanes, outputs
