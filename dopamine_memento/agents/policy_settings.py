"""The gin parameters of PPO and of PPG's auxiliary phase. The defaults are Procgen's baseline's."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Literal

import gin
import optax
from annotated_types import Ge, Lt

from dopamine_memento import augmentations
from dopamine_memento.agents.optimizers import create_optimizer
from dopamine_memento.agents.policy_learner import PolicyLearner
from dopamine_memento.agents.regularisers import Regulariser
from dopamine_memento.interfaces import (
    AgentContext,
    Count,
    CountOrZero,
    Fraction,
    NonNegative,
    Positive,
    SmallCount,
    StackSize,
)
from dopamine_memento.messages import UserError, ignore
from dopamine_memento.networks import torsos
from dopamine_memento.networks.heads import ActorCritic, ValueHead


@gin.configurable
@dataclasses.dataclass(frozen=True)
class AuxiliaryPhase:
    """What makes PPO into PPG."""

    period_rollouts: SmallCount = 32
    num_epochs: CountOrZero = 2
    augmentation: augmentations.Augmentation | None = None
    dropout: Annotated[float, Ge(0), Lt(1)] = 0.0


@gin.configurable
@dataclasses.dataclass(frozen=True)
class PPOAgent:
    network: torsos.TorsoFactory = torsos.ImpalaTorso
    stack_size: StackSize = 1
    previous_action: bool = False
    value_head: ValueHead = "shared"
    initializer: Literal["xavier", "fan_in"] = "xavier"
    rollout_steps: SmallCount = 256  # Of each lane.
    minibatch_size: Count = 2048
    num_epochs: Count = 3
    gamma: Fraction = 0.999
    gae_lambda: Fraction = 0.95
    ratio_clip: Positive = 0.2
    value_clip: Positive | None = 0.2
    value_weight: NonNegative = 0.25  # Of the squared error.
    entropy_weight: NonNegative = 0.01
    # Whether the entropy weight doubles while the share of distinct frames is under the threshold.
    adaptive_entropy: bool = False
    distinct_frames_threshold: Fraction = 0.9
    reward_scaling: Literal["fragment", "discounted_return", "none"] = "discounted_return"
    max_gradient_element: Positive | None = None
    max_gradient_norm: Positive | None = 0.5
    frames_on_device: bool | None = None
    noise_scale: NonNegative = 0.0  # σ₀ of noisy nets.
    lstm_units: CountOrZero = 0  # With any, the policy is recurrent.
    regulariser: Callable[[], Regulariser] | None = None

    def entropy_weight_for(self, distinct_frames: float) -> float:
        stuck = self.adaptive_entropy and distinct_frames < self.distinct_frames_threshold
        return self.entropy_weight * (2.0 if stuck else 1.0)

    def create_learner(self, context: AgentContext, phase: AuxiliaryPhase | None) -> PolicyLearner:
        self._check(context, phase)
        if self.initializer == "xavier":
            init, policy_init = torsos.XAVIER_UNIFORM, torsos.fan_in_uniform(1e-4)
        else:
            init = policy_init = torsos.fan_in_uniform(1 / 3)
        dropout = phase.dropout if phase else 0.0
        policy_torso, value_torso = (
            torsos.create_torso(self.network, init, dropout, self.previous_action, self.noise_scale)
            for _ in range(2)
        )
        network = ActorCritic(
            policy_torso,
            value_torso if self.value_head == "separate" else None,
            context.spec.num_actions,
            self.previous_action,
            self.value_head == "detached",
            init,
            policy_init,
            self.noise_scale,
        )
        limits = (
            (optax.clip, self.max_gradient_element),
            (optax.clip_by_global_norm, self.max_gradient_norm),
        )
        clipping = optax.chain(
            *(clip(limit) if limit else optax.identity() for clip, limit in limits)
        )
        if regulariser := self.regulariser() if self.regulariser else None:
            regulariser.check(context.spec, is_recurrent=bool(self.lstm_units))
        return PolicyLearner(
            context.spec,
            network,
            clipping,
            create_optimizer("adam"),
            self.ratio_clip,
            self.value_clip,
            self.value_weight,
            self.lstm_units,
            regulariser,
        )

    def _check(self, context: AgentContext, phase: AuxiliaryPhase | None) -> None:
        if self.minibatch_size > (rollout := self.rollout_steps * context.num_lanes):
            raise UserError(
                f"PPOAgent.minibatch_size ({self.minibatch_size}) exceeds a rollout, which is "
                f"PPOAgent.rollout_steps × Runner.num_envs = {rollout} steps."
            )
        if not self.adaptive_entropy:
            ignore("PPOAgent", "distinct_frames_threshold", because="adaptive_entropy is off")
        if phase and not phase.num_epochs:
            ignore("AuxiliaryPhase", "augmentation", "dropout", because="its num_epochs is 0")
        if context.skip_exploration:
            raise UserError("Memento.restart_exploration would have no effect: PPO has no epsilon.")
        if phase and phase.augmentation:
            augmentations.check("AuxiliaryPhase.augmentation", phase.augmentation, context.spec)
        if self.lstm_units and self.value_head == "separate":
            raise UserError("PPOAgent.lstm_units needs one network, not a 'separate' value_head.")
        if self.lstm_units and self.minibatch_size < self.rollout_steps:
            raise UserError(
                f"PPOAgent.minibatch_size ({self.minibatch_size}) must hold a whole sequence, "
                f"which is PPOAgent.rollout_steps ({self.rollout_steps})."
            )
