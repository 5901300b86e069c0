"""PPO: collects a rollout from all lanes, then learns from it. With an auxiliary phase, PPG."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from dopamine_memento import devices
from dopamine_memento.agents.averages import Averages
from dopamine_memento.agents.frozen import FrozenProblem, Sources
from dopamine_memento.agents.novelty import FrameNovelty
from dopamine_memento.agents.policy_learner import Minibatch, PolicyLearner, PolicyWeights
from dopamine_memento.agents.policy_settings import AuxiliaryPhase, PPOAgent
from dopamine_memento.interfaces import AgentContext, Policy, State, Step, Tree
from dopamine_memento.losses.policy import generalized_advantages
from dopamine_memento.networks.heads import Prediction
from dopamine_memento.replay.frames import Stacks
from dopamine_memento.replay.ring import StepRing
from dopamine_memento.rewards.scaling import SCALERS

# Bounds the frames that the host gathers at once, where they are not on the device.
_MAX_BLOCK_UPDATES = 8


class _Rollout(NamedTuple):
    """What followed each of some steps: [time, lanes]."""

    action: np.ndarray
    reward: np.ndarray
    acted: np.ndarray
    terminated: np.ndarray

    @classmethod
    def read(cls, ring: StepRing, rows: range) -> "_Rollout":
        ids = ring.ids(rows).reshape(len(rows), -1)
        fields = ("previous_action", "learning_reward", "is_terminal")
        action, reward, terminated = (ring.read(field, ids + ring.num_lanes) for field in fields)
        return cls(action, reward.astype(float), ring.leads_on(ids), terminated)


def _sample(log_probabilities: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return (log_probabilities + rng.gumbel(size=log_probabilities.shape)).argmax(axis=-1)


def _select(ring: StepRing, ids: np.ndarray, **columns: np.ndarray) -> Minibatch:
    return Minibatch(ring.stacks(ids), ring.read("previous_action", ids), **columns)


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
        key = jax.random.key(self._rng.integers(2**31))
        self._learned: PolicyWeights = jax.jit(learner.init, static_argnums=1)(key, self.stack_size)
        lanes, steps = context.num_lanes, settings.rollout_steps
        self._scaler = SCALERS[settings.reward_scaling](lanes, settings.gamma)
        self._novelty = FrameNovelty(lanes)
        self._averages = Averages()
        self._log_probabilities = np.zeros((steps, lanes, context.spec.num_actions), np.float32)
        self._values = np.zeros((steps + 1, lanes), np.float32)
        rollouts_kept = auxiliary.period_rollouts if auxiliary else 1
        self._value_targets = np.zeros((rollouts_kept * steps, lanes), np.float32)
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
        if newest % len(self._value_targets) == 0:
            if self._auxiliary and self._auxiliary.num_epochs:
                rows = range(newest - len(self._value_targets), newest)
                self._auxiliary_phase(rows, self._auxiliary)
            ring.forget_before(newest)

    def act(self, step: Step) -> np.ndarray:
        time = self.experience.rows[-1] % self._settings.rollout_steps
        self._log_probabilities[time], self._values[time], _ = self._predict_newest(step)
        return _sample(self._log_probabilities[time], self._rng)

    def learn(self) -> None:
        """Nothing: learning while the lanes move would leave their actions off-policy."""

    def pop_summary(self) -> State:
        return self._averages.pop()

    def policy(self, seed: Sequence[int]) -> Policy:
        params, rng = devices.copy(self._learned.params), np.random.default_rng(seed)

        def act(step: Step) -> np.ndarray:
            new = self._predict(params, None, Stacks(None, step.observation), step.previous_action)
            return _sample(np.asarray(new.log_probabilities), rng)

        return act

    def frozen_problem(self, sources: Sources) -> FrozenProblem:
        """Fresh rollouts, with the value targets that the agent would give them now."""
        ring = sources.dataset() or sources.play()
        rollout, ids = _Rollout.read(ring, ring.rows[:-1]), ring.ids(ring.rows)
        values = self._predict_stored(ring, ids).value.reshape(len(ring.rows), -1)
        advantages = self._advantages(rollout, self._scaler.scale(rollout.reward), values)
        targets = (values[:-1] + advantages).astype(np.float32).ravel()  # A new ring's ids.
        return FrozenProblem(
            ring=ring,
            ids=ring.transition_ids(ring.rows[:-1]),
            examples=lambda ids: _select(ring, ids, value_target=targets[ids]),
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
        }

    def set_state(self, state: State) -> None:
        self.updates = state["updates"]
        self._rng.bit_generator.state = state["rng"]
        for array, saved in zip(self._arrays, state["arrays"], strict=True):
            array[:] = saved
        for part, saved in zip(self._parts, state["parts"], strict=True):
            part.set_state(saved)

    @property
    def _arrays(self) -> Sequence[np.ndarray]:
        return self._log_probabilities, self._values, self._value_targets

    @property
    def _parts(self) -> Sequence[Tree]:
        return self.experience, self._scaler, self._novelty, self._averages

    def _predict_newest(self, step: Step) -> Prediction:
        ring = self.experience
        mirror = ring.frames.mirror
        # Where the frames are on the device already, only their slots are sent.
        stacks = (
            Stacks(None, step.observation)
            if mirror is None
            else ring.stacks(ring.ids(ring.rows[-1:]))
        )
        return jax.device_get(
            self._predict(self._learned.params, mirror, stacks, step.previous_action)
        )

    def _predict_stored(self, ring: StepRing, ids: np.ndarray) -> Tree:
        """A `Prediction` on the host, made in pieces of one size."""
        size, parts = self._settings.minibatch_size, []
        for start in range(0, len(ids), size):
            piece = np.resize(ids[start : start + size], size)
            inputs = (ring.frames.mirror, ring.stacks(piece), ring.read("previous_action", piece))
            parts.append(jax.device_get(self._predict(self._learned.params, *inputs)))
        return jax.tree.map(lambda *pieces: np.concatenate(pieces)[: len(ids)], *parts)

    def _advantages(self, rollout: _Rollout, rewards: np.ndarray, values: np.ndarray) -> np.ndarray:
        gamma, gae_lambda = self._settings.gamma, self._settings.gae_lambda
        return generalized_advantages(
            rewards, values, rollout.acted, rollout.terminated, gamma, gae_lambda
        )

    def _policy_phase(self, rows: range) -> None:
        settings, ring = self._settings, self.experience
        rollout = _Rollout.read(ring, rows)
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

        def update(batches: Minibatch) -> Tree:
            # It costs two more gradients, so it is taken once an iteration.
            if "gradient_cosine" not in self._averages:
                first = jax.tree.map(lambda column: column[0], batches)
                cosine = self._gradient_cosine(self._learned.params, ring.frames.mirror, first)
                self._averages.add({"gradient_cosine": np.asarray(cosine)})
            return self._policy_block(self._learned, (ring.frames.mirror, entropy_weight), batches)

        self._run_epochs(
            update,
            rows,
            settings.num_epochs,
            value_target=targets.astype(np.float32),
            old_log_probabilities=self._log_probabilities,
            old_value=self._values[:-1],
            action=rollout.action,
            advantage=standardised.astype(np.float32),
        )

    def _auxiliary_phase(self, rows: range, phase: AuxiliaryPhase) -> None:
        ring = self.experience
        old = self._predict_stored(ring, ring.ids(rows)).log_probabilities

        def update(batches: Minibatch) -> Tree:
            seeds = self._rng.integers(2**31, size=len(batches.mask), dtype=np.int32)
            return self._auxiliary_block(self._learned, ring.frames.mirror, (batches, seeds))

        self._run_epochs(
            update,
            rows,
            phase.num_epochs,
            value_target=self._value_targets,
            old_log_probabilities=old.reshape(*self._value_targets.shape, -1),
        )

    def _run_epochs(
        self, update: Callable[[Minibatch], Tree], rows: range, epochs: int, **columns: np.ndarray
    ) -> None:
        """Passes over the steps of `rows` that took an action. Columns are [time, lanes]."""
        ring, size = self.experience, self._settings.minibatch_size
        ids = ring.ids(rows)
        acted = np.flatnonzero(ring.leads_on(ids))
        count = math.ceil(len(ids) / size)
        # Filled column by column, so that the minibatches share the padding evenly.
        mask = len(acted) > np.arange(count * size).reshape(size, count).T
        for _ in range(epochs):
            order = np.resize(self._rng.permutation(acted), (size, count)).T
            for start in range(0, count, _MAX_BLOCK_UPDATES):
                block = slice(start, start + _MAX_BLOCK_UPDATES)
                where = np.divmod(order[block], ring.num_lanes)
                chosen = {name: column[where] for name, column in columns.items()}
                batches = _select(ring, ids[order[block]], mask=mask[block], **chosen)
                self._learned, statistics = update(batches)
                self._averages.add(jax.device_get(statistics))
        self.updates += epochs * count
