"""PPO (Schulman et al. 2017), with the defaults of Procgen's baseline."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import ClassVar, Literal

import gin
import jax
import jax.numpy as jnp
import numpy as np
import optax

from dopamine_memento import devices
from dopamine_memento.agents.agent import Weights
from dopamine_memento.agents.novelty import FrameNovelty
from dopamine_memento.agents.ppg import AuxiliaryPhase
from dopamine_memento.agents.regularisers import Regulariser
from dopamine_memento.agents.rollout_agent import RolloutAgent
from dopamine_memento.interfaces import (
    CountOrZero,
    Fraction,
    NonNegative,
    Positive,
    StackSize,
    Step,
    Tree,
)
from dopamine_memento.losses import policy
from dopamine_memento.losses.terms import Statistics
from dopamine_memento.messages import UserError, ignore
from dopamine_memento.networks import torsos
from dopamine_memento.networks.heads import ActorCritic
from dopamine_memento.networks.inputs import Outputs
from dopamine_memento.replay.compiling import compile_on_batch
from dopamine_memento.replay.ring import StepRing
from dopamine_memento.replay.rollouts import Minibatch, Rollout
from dopamine_memento.rewards.scaling import SCALERS


@gin.configurable(denylist=["run", "auxiliary"])
@dataclasses.dataclass(eq=False)
class PPOAgent(RolloutAgent):
    """With an `auxiliary` phase, it is PPG.

    Args:
        previous_action: Whether the network sees the previous action.
        value_head: 'shared' with the policy's torso, 'detached' from it, or on a 'separate' one.
        initializer: 'xavier', with a policy that starts near uniform, or 'fan_in'.
        gae_lambda: The λ of generalised advantage estimation.
        ratio_clip: How far the ratio of probabilities may move before it stops paying.
        value_clip: The same for the value, or None.
        value_weight: The weight of the squared error of the value.
        entropy_weight: The weight of the entropy bonus.
        adaptive_entropy: Whether that weight doubles while frames repeat.
        distinct_frames_threshold: The share of distinct frames under which they count as repeating.
        reward_scaling: Whose running deviation divides rewards: that of a lane's sum over a
            'fragment', that of the 'discounted_return', or 'none'.
        max_gradient_element: Each element of the gradient is clipped to this, unless it is None.
        max_gradient_norm: And then the gradient's norm.
        noise_scale: σ₀ of noisy nets, or 0 for plain layers.
        noisy_value: Whether noisy nets include the value head.
        lstm_units: The size of an LSTM after the torso, or 0 for none.
        regulariser: A loss term that may have a bandit, such as @DrAC or @Mixreg.
    """

    network: torsos.TorsoFactory = torsos.ImpalaTorso
    stack_size: StackSize = 1
    previous_action: bool = False
    value_head: Literal["shared", "detached", "separate"] = "shared"
    initializer: Literal["xavier", "fan_in"] = "xavier"
    gae_lambda: Fraction = 0.95
    ratio_clip: Positive = 0.2
    value_clip: Positive | None = 0.2
    value_weight: NonNegative = 0.25
    entropy_weight: NonNegative = 0.01
    adaptive_entropy: bool = False
    distinct_frames_threshold: Fraction = 0.9
    reward_scaling: Literal["fragment", "discounted_return", "none"] = "discounted_return"
    max_gradient_element: Positive | None = None
    max_gradient_norm: Positive | None = 0.5
    noise_scale: NonNegative = 0.0
    noisy_value: bool = True
    lstm_units: CountOrZero = 0
    regulariser: Callable[[], Regulariser] | None = None
    auxiliary: AuxiliaryPhase | None = None

    recorded_outputs: ClassVar[Sequence[str]] = ("log_probabilities", "value")

    def create_model(self) -> ActorCritic:
        if self.initializer == "xavier":
            init, policy_init = torsos.XAVIER_UNIFORM, torsos.fan_in_uniform(1e-4)
        else:
            init = policy_init = torsos.fan_in_uniform(1 / 3)
        dropout = self.auxiliary.dropout if self.auxiliary else 0.0
        torso, value_torso = (
            torsos.create_torso(self.network, init, dropout, self.previous_action, self.noise_scale)
            for _ in range(2)
        )
        return ActorCritic(
            torso=torso,
            num_actions=self.spec.num_actions,
            kernel_init=init,
            head_fn=self.run.head,
            noise_scale=self.noise_scale,
            value_noise_scale=self.noise_scale * self.noisy_value,
            policy_init=policy_init,
            value_torso=value_torso if self.value_head == "separate" else None,
            sees_previous_action=self.previous_action,
            detach_value=self.value_head == "detached",
        )

    def create_optimizer(self) -> optax.GradientTransformation:
        element, norm = self.max_gradient_element, self.max_gradient_norm
        self.clipping = optax.chain(
            optax.clip(element) if element else optax.identity(),
            optax.clip_by_global_norm(norm) if norm else optax.identity(),
        )
        return optax.chain(self.clipping, super().create_optimizer())

    def blank_memory(self, num_lanes: int) -> np.ndarray | None:
        return np.zeros((num_lanes, 2 * self.lstm_units), np.float32) if self.lstm_units else None

    def draw(self, rng: np.random.Generator, num_lanes: int) -> np.ndarray:
        return rng.gumbel(size=(num_lanes, self.spec.num_actions))

    def choose(self, outputs: Outputs, drawn: np.ndarray) -> np.ndarray:
        """Samples from the policy."""
        return (np.asarray(outputs.log_probabilities) + drawn).argmax(axis=-1)

    def loss_parts(self, outputs: Outputs, batch: Minibatch) -> Statistics:
        """The minibatch means that make up the loss, and two measures of the step's size."""
        log_probability = outputs.log_probabilities[jnp.arange(len(batch.action)), batch.action]
        ratio = jnp.exp(log_probability - batch.old_log_probability)
        parts = {
            "policy_loss": policy.clipped_policy_loss(ratio, batch.advantage, self.ratio_clip),
            "value_loss": policy.clipped_value_loss(
                outputs.value, batch.old_value, batch.value_target, self.value_clip
            ),
            "entropy": policy.entropy(outputs.log_probabilities),
            "kl": policy.kl_divergence(batch.old_log_probabilities, outputs.log_probabilities),
            "clip_fraction": jnp.abs(ratio - 1) > self.ratio_clip,
        }
        return {name: batch.mean(values) for name, values in parts.items()}

    def update(
        self, weights: Weights, batch: Minibatch, states: Tree = None
    ) -> tuple[Weights, Statistics]:
        terms = self.bind_terms(batch.seed, states)
        batch = terms.rewrite(batch)

        def objective(params: Tree) -> tuple[jax.Array, Statistics]:
            parts = self.loss_parts(outputs := self.apply(params, batch.observation), batch)
            extra_loss, statistics = terms(params, batch, outputs)
            loss = parts["policy_loss"] + self.value_weight * parts["value_loss"]
            loss += extra_loss - batch.entropy_weight * parts["entropy"]
            return loss, parts | statistics | {"loss": loss}

        weights, gradients, statistics = self.descend(weights, objective)
        clipped, _ = self.clipping.update(gradients, self.clipping.init(gradients))
        statistics["gradient_norm"] = optax.tree.norm(gradients)
        statistics["clipped_gradient_norm"] = optax.tree.norm(clipped)
        return weights, statistics

    def losses(self, params: Tree, batch: Minibatch) -> jax.Array:
        """Each step's unclipped value loss, through the whole network even for a detached head."""
        values = self.apply(params, batch.observation).auxiliary_values[:, -1]
        return self.value_weight * (values - batch.value_target) ** 2

    def gradient_cosine(self, params: Tree, batch: Minibatch) -> jax.Array:
        """Between the policy's and the value's gradients on the policy's torso; 0 if one is 0."""

        def torso_gradient(part: str) -> Tree:
            def loss(params: Tree) -> jax.Array:
                return self.loss_parts(self.apply(params, batch.observation), batch)[part]

            return jax.grad(loss)(params)["params"].get("torso", {})

        ours, theirs = torso_gradient("policy_loss"), torso_gradient("value_loss")
        norms = optax.tree.norm(ours) * optax.tree.norm(theirs)
        return jnp.where(norms > 0, optax.tree.vdot(ours, theirs) / norms, 0)

    # The rest runs on the host.

    def __post_init__(self) -> None:
        self._check()
        super().__post_init__()
        self._scaler = SCALERS[self.reward_scaling](self.run.num_lanes, self.gamma)
        self.reward_moments = self._scaler.moments
        self._novelty, self._bandit = FrameNovelty(self.run.num_lanes), None
        if self.regulariser:
            self.loss_terms.append(regulariser := self.regulariser())
            regulariser.check(self.spec, is_recurrent=bool(self.lstm_units))
            self._bandit = regulariser.create_bandit()
        self._auxiliary_phase = self.auxiliary.compile_for(self) if self.auxiliary else None
        self._gradient_cosine = compile_on_batch(self.gradient_cosine)
        self._draw_noise()

    @property
    def rollouts_kept(self) -> int:
        return self.auxiliary.period_rollouts if self.auxiliary else 1

    @property
    def parts(self) -> Sequence[Tree]:
        parts = (self.experience, self._scaler, self._novelty, self.averages)
        return (*parts, self._bandit) if self._bandit else parts

    def updates_in(self, steps: int) -> int:
        in_whole_periods = steps - steps % self.value_targets.size
        epochs = self.auxiliary.num_epochs if self.auxiliary else 0
        return super().updates_in(steps) + in_whole_periods * epochs // self.minibatch_size

    def observe(self, step: Step, rewards: np.ndarray) -> None:
        self._novelty.observe(step)
        super().observe(step, rewards)

    def compute_targets(self, rollout: Rollout, outputs: Outputs) -> np.ndarray:
        scaled = rollout._replace(reward=self._scaler.scale(rollout.reward))
        return outputs.value[:-1] + self._advantages(scaled, outputs.value)

    def training_batch(
        self, examples: Minibatch, ring: StepRing, ids: np.ndarray, rng: np.random.Generator
    ) -> Minibatch:
        old = jax.device_get(self.outputs_for(self.weights.params, examples.observation))
        batch = super().training_batch(examples, ring, ids, rng)
        return batch._replace(
            old_log_probabilities=old.log_probabilities,
            old_log_probability=old.log_probabilities[np.arange(len(ids)), batch.action],
            old_value=old.value,
            advantage=_standardised(batch.value_target - old.value, batch.mask),
            entropy_weight=np.float32(self.entropy_weight),
        )

    def learn_from(self, rows: range) -> None:
        if (rollout := Rollout.read(self.experience, rows)).acted.any():
            self._policy_phase(rows, self.with_bonus(rollout, self.recorded))
        self._draw_noise()
        if self._auxiliary_phase and rows.stop % len(self.value_targets) == 0:
            self._auxiliary_phase(range(rows.stop - len(self.value_targets), rows.stop))

    def _policy_phase(self, rows: range, rollout: Rollout) -> None:
        acted, old = rollout.acted, jax.tree.map(lambda column: column[:-1], self.recorded)
        rewards = self._scaler.learn_and_scale(rollout.reward, acted)
        advantages = self._advantages(rollout._replace(reward=rewards), self.recorded.value)
        targets = old.value + advantages
        self.value_targets[np.array(rows) % len(self.value_targets)] = targets
        novelty = self._novelty.pop()
        repeats = novelty["distinct_frames"] < self.distinct_frames_threshold
        entropy_weight = self.entropy_weight * (2.0 if self.adaptive_entropy and repeats else 1.0)
        self.averages.add(
            novelty
            | {
                "entropy_weight": entropy_weight,
                "value_target_mean": targets[acted].mean(),
                "value_target_deviation": targets[acted].std(),
                "explained_variance": 1 - advantages[acted].var() / (targets[acted].var() + 1e-12),
            }
        )
        if self._bandit:
            vars(self.loss_terms[0])["state"] = self._bandit.choose(float(targets[acted].mean()))
            self.averages.add(self._bandit.shares())

        def update(batches: Minibatch) -> Tree:
            # It costs two more gradients, so it is taken once an iteration.
            if "gradient_cosine" not in self.averages:
                first = jax.tree.map(lambda column: column[0], batches)
                cosine = self._gradient_cosine(self.weights.params, first)
                self.averages.add({"gradient_cosine": np.asarray(cosine)})
            weights = np.full(len(batches.mask), entropy_weight, np.float32)
            return self.run_block(batches._replace(entropy_weight=weights))

        taken = np.take_along_axis(old.log_probabilities, rollout.action[..., None], axis=-1)
        self.run_epochs(
            rows,
            self.num_epochs,
            update,
            noise=self.noise,
            value_target=targets.astype(np.float32),
            old_log_probabilities=old.log_probabilities,
            old_log_probability=taken[..., 0],
            old_value=old.value,
            action=rollout.action,
            advantage=_standardised(advantages, acted),
        )

    def _advantages(self, rollout: Rollout, values: np.ndarray) -> np.ndarray:
        return policy.generalized_advantages(
            rollout.reward, values, rollout.acted, rollout.terminated, self.gamma, self.gae_lambda
        )

    def _draw_noise(self) -> None:
        """Each lane keeps its noise from acting in a rollout to learning from it."""
        if self.noise_scale:
            self.noise = devices.draw_seeds(self.rng, self.run.num_lanes)

    def _check(self) -> None:
        if not self.adaptive_entropy:
            ignore("PPOAgent", "distinct_frames_threshold", because="adaptive_entropy is off")
        if not self.noise_scale:
            ignore("PPOAgent", "noisy_value", because="noise_scale is 0")
        if self.run.skip_exploration:
            raise UserError("Memento.restart_exploration would have no effect: PPO has no epsilon.")
        if self.lstm_units and self.value_head == "separate":
            raise UserError("PPOAgent.lstm_units needs one network, not a 'separate' value_head.")
        if self.lstm_units and self.minibatch_size < self.rollout_steps:
            raise UserError(
                f"PPOAgent.minibatch_size ({self.minibatch_size}) must hold a whole sequence, "
                f"which is PPOAgent.rollout_steps ({self.rollout_steps})."
            )


def _standardised(advantages: np.ndarray, acted: np.ndarray) -> np.ndarray:
    scaled = (advantages - advantages[acted].mean()) / (advantages[acted].std() + 1e-8)
    return scaled.astype(np.float32)
