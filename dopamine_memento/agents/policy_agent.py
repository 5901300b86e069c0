"""PPO: collects a rollout from all lanes, then learns from it. With an auxiliary phase, PPG."""

import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np

from dopamine_memento import devices
from dopamine_memento.agents.averages import Averages
from dopamine_memento.agents.frozen import FrozenProblem, Sources
from dopamine_memento.agents.minibatches import (
    Minibatch,
    Rollout,
    predict_in_order,
    select,
    shuffled_blocks,
)
from dopamine_memento.agents.novelty import FrameNovelty
from dopamine_memento.agents.policy_learner import PolicyLearner, PolicyWeights
from dopamine_memento.agents.policy_settings import AuxiliaryPhase, PPOAgent
from dopamine_memento.interfaces import AgentContext, Policy, State, Step, Tree
from dopamine_memento.losses.policy import generalized_advantages
from dopamine_memento.networks.heads import Carried, Prediction
from dopamine_memento.replay.frames import Stacks
from dopamine_memento.replay.ring import StepRing
from dopamine_memento.rewards.scaling import SCALERS


def _sample(log_probabilities: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return (log_probabilities + rng.gumbel(size=log_probabilities.shape)).argmax(axis=-1)


def _batch_of(step: Step, stacks: Stacks, noise: Tree, memory: Tree) -> Minibatch:
    carried = Carried(noise, memory, None if memory is None else step.is_first)
    return Minibatch(stacks, step.previous_action, carried=carried)


class PolicyAgent:
    """An `Agent`. It learns before it acts again, so each rollout comes from a single policy.

    Its ring is the auxiliary buffer as well: it holds the rollouts since the last such phase.
    """

    experience: StepRing

    def __init__(
        self,
        learner: PolicyLearner,
        settings: PPOAgent,
        auxiliary: AuxiliaryPhase | None,
        context: AgentContext,
    ) -> None:
        self.learner = learner
        self.stack_size = settings.stack_size
        self.updates = 0
        self._settings = settings
        self._auxiliary = auxiliary
        self._rng = np.random.default_rng(context.seed)
        self._learned: PolicyWeights = devices.initialise(learner.init, self._rng, self.stack_size)
        lanes, steps = context.num_lanes, settings.rollout_steps
        self.first_update = (lanes * steps, "PPOAgent.rollout_steps or Runner.num_envs")
        self._scaler = SCALERS[settings.reward_scaling](lanes, settings.gamma)
        self._novelty = FrameNovelty(lanes)
        self._averages = Averages()
        self._log_probabilities = np.zeros((steps, lanes, context.spec.num_actions), np.float32)
        self._values = np.zeros((steps + 1, lanes), np.float32)
        rollouts_kept = auxiliary.period_rollouts if auxiliary else 1
        self._value_targets = np.zeros((rollouts_kept * steps, lanes), np.float32)
        # Each lane keeps its noise from acting in a rollout to learning from it.
        self._noise = devices.draw_seeds(self._rng, lanes) if settings.noise_scale else None
        # Now, at the start of the rollout, and at the start of the auxiliary buffer.
        self._memory = self._rollout_memory = self._buffer_memory = learner.blank_memory(lanes)
        self._bandit = learner.regulariser.create_bandit() if learner.regulariser else None
        self._predict = jax.jit(learner.predict)
        self._gradient_cosine = jax.jit(learner.gradient_cosine)
        self._policy_block = devices.compile_block(learner.policy_update)
        augment = auxiliary.augmentation if auxiliary else None
        self._auxiliary_block = devices.compile_block(
            functools.partial(learner.auxiliary_update, augment)
        )

    @property
    def weights(self) -> Tree:
        return {"network": self._learned, "reward_moments": self._scaler.moments}

    @weights.setter
    def weights(self, weights: Tree) -> None:
        self._learned, self._scaler.moments = weights["network"], weights["reward_moments"]

    @property
    def experience_steps(self) -> int:
        rows, lanes = self._value_targets.shape
        return (rows + self.stack_size) * lanes

    def allocate(self, num_start_states: int) -> None:
        lanes = self._value_targets.shape[1]
        self.experience = StepRing(
            self.learner.spec,
            self.stack_size,
            lanes,
            self.experience_steps // lanes,
            num_start_states,
            self._settings.frames_on_device,
            sized_by="Runner.num_envs, PPOAgent.rollout_steps or AuxiliaryPhase.period_rollouts",
        )

    def observe(self, step: Step, rewards: np.ndarray) -> None:
        ring, length = self.experience, self._settings.rollout_steps
        ring.add(step, rewards)
        self._novelty.observe(step)
        newest = ring.rows[-1]
        if newest == 0 or newest % length:
            return
        self._values[-1] = self._predict_newest(step).value
        self._policy_phase(range(newest - length, newest))
        self._rollout_memory = self._memory
        if self._noise is not None:
            self._noise = devices.draw_seeds(self._rng, len(self._noise))
        if newest % len(self._value_targets) == 0:
            if self._auxiliary and self._auxiliary.num_epochs:
                rows = range(newest - len(self._value_targets), newest)
                self._auxiliary_phase(rows, self._auxiliary)
            self._buffer_memory = self._memory
            ring.forget_before(newest)

    def act(self, step: Step) -> np.ndarray:
        time = self.experience.rows[-1] % self._settings.rollout_steps
        self._log_probabilities[time], self._values[time], _, self._memory = self._predict_newest(
            step
        )
        return _sample(self._log_probabilities[time], self._rng)

    def learn(self) -> None:
        """Nothing: learning while the lanes move would leave their actions off-policy."""

    def pop_summary(self) -> State:
        return self._averages.pop()

    def policy(self, seed: Sequence[int]) -> Policy:
        params, rng = devices.copy(self._learned.params), np.random.default_rng(seed)
        memory = None

        def act(step: Step) -> np.ndarray:
            nonlocal memory
            memory = self.learner.blank_memory(len(step.is_first)) if memory is None else memory
            batch = _batch_of(step, Stacks(None, step.observation), None, memory)
            new = self._predict(params, None, batch)
            memory = new.memory
            return _sample(np.asarray(new.log_probabilities), rng)

        return act

    def frozen_problem(self, sources: Sources) -> FrozenProblem:
        """Fresh rollouts, with the value targets that the agent would give them now.

        A recurrent policy's memory before each step is computed once too, and is then an input.
        """
        ring = sources.dataset() or sources.play()
        rollout = Rollout.read(ring, ring.rows[:-1])
        blank = self.learner.blank_memory(ring.num_lanes)
        _, values, _, memories = self._predict_stored(ring, ring.rows, blank, memory_period=1)
        advantages = self._advantages(rollout, self._scaler.scale(rollout.reward), values)
        targets = (values[:-1] + advantages).astype(np.float32)

        def examples(ids: np.ndarray) -> Minibatch:
            where = np.divmod(ids, ring.num_lanes)  # A new ring's ids begin at 0.
            memory = None if memories is None else memories[where]
            return select(ring, ids, memory, value_target=targets[where])

        return FrozenProblem(
            ring=ring,
            ids=ring.transition_ids(ring.rows[:-1]),
            examples=examples,
            losses=self.learner.value_losses,
            params=self._learned.params,
            optimizer=self.learner.optimizer,
            optimizer_state=self._learned.optimizer,
            notes={"source": "fresh rollouts"},
        )

    def get_state(self) -> State:
        return {
            "updates": self.updates,
            "rng": self._rng.bit_generator.state,
            "arrays": [array.copy() for array in self._arrays],
            "parts": [part.get_state() for part in self._parts],
            "noise": self._noise,
            "memories": [self._memory, self._rollout_memory, self._buffer_memory],
        }

    def set_state(self, state: State) -> None:
        self.updates = state["updates"]
        self._rng.bit_generator.state = state["rng"]
        for array, saved in zip(self._arrays, state["arrays"], strict=True):
            array[:] = saved
        for part, saved in zip(self._parts, state["parts"], strict=True):
            part.set_state(saved)
        if self._noise is not None:
            self._noise = state["noise"]
        if self._memory is not None:
            self._memory, self._rollout_memory, self._buffer_memory = state["memories"]

    @property
    def _arrays(self) -> Sequence[np.ndarray]:
        return self._log_probabilities, self._values, self._value_targets

    @property
    def _parts(self) -> Sequence[Tree]:
        parts = (self.experience, self._scaler, self._novelty, self._averages, self._bandit)
        return [part for part in parts if part is not None]

    def _predict_newest(self, step: Step) -> Prediction:
        ring = self.experience
        mirror = ring.frames.mirror
        # Where the frames are on the device already, only their slots are sent.
        stacks = (
            Stacks(None, step.observation)
            if mirror is None
            else ring.stacks(ring.ids(ring.rows[-1:]))
        )
        batch = _batch_of(step, stacks, self._noise, self._memory)
        return jax.device_get(self._predict(self._learned.params, mirror, batch))

    def _predict_stored(
        self, ring: StepRing, rows: range, memory: Tree, memory_period: int
    ) -> Tree:
        predict = functools.partial(self._predict, self._learned.params, ring.frames.mirror)
        size = self._settings.minibatch_size
        return predict_in_order(predict, ring, rows, size, memory, memory_period)

    def _advantages(self, rollout: Rollout, rewards: np.ndarray, values: np.ndarray) -> np.ndarray:
        gamma, gae_lambda = self._settings.gamma, self._settings.gae_lambda
        return generalized_advantages(
            rewards, values, rollout.acted, rollout.terminated, gamma, gae_lambda
        )

    def _policy_phase(self, rows: range) -> None:
        settings, ring = self._settings, self.experience
        rollout = Rollout.read(ring, rows)
        if not (acted := rollout.acted).any():
            return
        rewards = self._scaler.learn_and_scale(rollout.reward, acted)
        advantages = self._advantages(rollout, rewards, self._values)
        targets = self._values[:-1] + advantages
        self._value_targets[np.array(rows) % len(self._value_targets)] = targets
        standardised = (advantages - advantages[acted].mean()) / (advantages[acted].std() + 1e-8)
        novelty = self._novelty.pop()
        entropy_weight = settings.entropy_weight_for(novelty["distinct_frames"])
        self._averages.add(
            novelty
            | {
                "entropy_weight": entropy_weight,
                "value_target_mean": targets[acted].mean(),
                "value_target_deviation": targets[acted].std(),
                "explained_variance": 1 - advantages[acted].var() / (targets[acted].var() + 1e-12),
            }
        )

        arm = 0
        if self._bandit:
            arm = self._bandit.choose(float(targets[acted].mean()))
            self._averages.add(self._bandit.shares())

        def update(batches: Minibatch) -> Tree:
            mirror, count = ring.frames.mirror, len(batches.mask)
            draws = self.learner.regulariser is not None
            seeds = devices.draw_seeds(self._rng, count) if draws else np.zeros(count, np.int32)
            # It costs two more gradients, so it is taken once an iteration.
            if "gradient_cosine" not in self._averages:
                first = jax.tree.map(lambda column: column[0], batches)
                cosine = self._gradient_cosine(self._learned.params, mirror, first)
                self._averages.add({"gradient_cosine": np.asarray(cosine)})
            shared = (mirror, entropy_weight, arm)
            return self._policy_block(self._learned, shared, batches._replace(seed=seeds))

        taken = np.take_along_axis(self._log_probabilities, rollout.action[..., None], axis=-1)
        self._run_epochs(
            update,
            rows,
            settings.num_epochs,
            None if self._rollout_memory is None else self._rollout_memory[None],
            noise=None if self._noise is None else np.broadcast_to(self._noise, acted.shape),
            value_target=targets.astype(np.float32),
            old_log_probabilities=self._log_probabilities,
            old_log_probability=taken[..., 0],
            old_value=self._values[:-1],
            action=rollout.action,
            advantage=standardised.astype(np.float32),
        )

    def _auxiliary_phase(self, rows: range, phase: AuxiliaryPhase) -> None:
        ring = self.experience
        old = self._predict_stored(ring, rows, self._buffer_memory, self._settings.rollout_steps)

        def update(batches: Minibatch) -> Tree:
            seeded = batches._replace(seed=devices.draw_seeds(self._rng, len(batches.mask)))
            return self._auxiliary_block(self._learned, ring.frames.mirror, seeded)

        self._run_epochs(
            update,
            rows,
            phase.num_epochs,
            old.memory,
            value_target=self._value_targets,
            old_log_probabilities=old.log_probabilities,
        )

    def _run_epochs(
        self,
        update: Callable[[Minibatch], Tree],
        rows: range,
        epochs: int,
        memories: np.ndarray | None,
        **columns: Tree,
    ) -> None:
        ring, size = self.experience, self._settings.minibatch_size
        for _ in range(epochs):
            for batches in shuffled_blocks(ring, rows, size, self._rng, memories, **columns):
                self._learned, statistics = update(batches)
                self._averages.add(jax.device_get(statistics))
                self.updates += len(batches.mask)
