"""DQN, C51, Rainbow and SAC as settings of one agent, under Dopamine's gin names and defaults."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Annotated, Literal

import gin
import numpy as np
from annotated_types import Ge, Le

from dopamine_memento.agents.optimizers import OptimizerName, create_optimizer
from dopamine_memento.agents.soft_learner import SoftLearner
from dopamine_memento.agents.value_agent import Cadence, ValueAgent
from dopamine_memento.agents.value_learner import ValueLearner
from dopamine_memento.interfaces import (
    AgentContext,
    Count,
    CountOrZero,
    EnvSpec,
    Fraction,
    NonNegative,
    Positive,
    StackSize,
)
from dopamine_memento.losses import ValueLoss, soft, td
from dopamine_memento.losses.categorical import CategoricalLoss
from dopamine_memento.messages import UserError, ignore
from dopamine_memento.networks import torsos
from dopamine_memento.networks.heads import SoftActorCritic, ValueNetwork
from dopamine_memento.replay.buffer import ReplayBuffer
from dopamine_memento.replay.samplers import (
    PrioritizedSamplingDistribution,
    SamplerFactory,
    UniformSampler,
)

_ReplayScheme = Literal["uniform", "prioritized"] | SamplerFactory
_SAMPLERS: dict[str, SamplerFactory] = {
    "uniform": UniformSampler,
    "prioritized": PrioritizedSamplingDistribution,
}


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


@dataclasses.dataclass(frozen=True)
class _ValueSettings:
    """Periods and `min_replay_history` are in agent steps, summed over all lanes."""

    network: torsos.TorsoFactory = torsos.NatureTorso
    stack_size: StackSize = 4
    gamma: Fraction = 0.99
    update_horizon: Annotated[int, Ge(1), Le(1000)] = 1
    min_replay_history: CountOrZero = 20_000
    update_period: Count = 4
    target_update_period: Count = 8_000
    epsilon_fn: Callable[[int, int, int, float], float] = linearly_decaying_epsilon
    epsilon_train: Fraction = 0.01
    epsilon_eval: Fraction = 0.001
    epsilon_decay_period: Count = 250_000
    optimizer: OptimizerName = "adam"
    replay_scheme: _ReplayScheme = "uniform"
    # By default, the updates that one round of all lanes earns.
    block_updates: Count | None = None

    def _create_learner(self, spec: EnvSpec, diagnostics: bool) -> ValueLearner:
        raise NotImplementedError

    def build(self, context: AgentContext, diagnostics: bool) -> ValueAgent:
        if context.skip_exploration and self.epsilon_fn is identity_epsilon:
            raise UserError(
                "Memento.restart_exploration would have no effect: epsilon is constant."
            )
        if self.epsilon_fn is identity_epsilon:
            ignore(type(self).__name__, "epsilon_decay_period", because="epsilon is constant")
        spec, learner = context.spec, self._create_learner(context.spec, diagnostics)
        agent_rng, replay_rng = np.random.default_rng(context.seed).spawn(2)
        scheme = self.replay_scheme
        replay = ReplayBuffer(
            spec,
            self.stack_size,
            context.num_lanes,
            self.update_horizon,
            self.gamma,
            _SAMPLERS[scheme] if isinstance(scheme, str) else scheme,
            replay_rng,
        )
        epsilon_at = functools.partial(self._epsilon, context.skip_exploration)
        cadence = self._cadence(context.num_lanes)
        return ValueAgent(
            learner, replay, cadence, self.stack_size, epsilon_at, self.epsilon_eval, agent_rng
        )

    def _epsilon(self, skip_exploration: bool, step: int) -> float:
        schedule = identity_epsilon if skip_exploration else self.epsilon_fn
        return schedule(
            self.epsilon_decay_period, step, self.min_replay_history, self.epsilon_train
        )

    def _cadence(self, num_lanes: int) -> Cadence:
        updates_per_copy = max(1, self.target_update_period // self.update_period)
        per_round = max(1, num_lanes // self.update_period)
        block_updates = self.block_updates or min(per_round, updates_per_copy)
        if block_updates > updates_per_copy:
            raise UserError(
                f"{type(self).__name__}.block_updates ({block_updates}) exceeds the "
                f"{updates_per_copy} updates in a target_update_period."
            )
        return Cadence(
            self.min_replay_history, self.update_period, self.target_update_period, block_updates
        )


@dataclasses.dataclass(frozen=True)
class _QLearningSettings(_ValueSettings):
    """The three parts of Rainbow (Hessel et al. 2018) that Dopamine's leaves out."""

    dueling: bool = False
    double_dqn: bool = False
    noise_scale: NonNegative = 0.0  # σ₀ of noisy nets.

    def _loss(self) -> ValueLoss:
        raise NotImplementedError

    def _kernel_init(self) -> torsos.Initializer:
        raise NotImplementedError

    def _create_learner(self, spec: EnvSpec, diagnostics: bool) -> ValueLearner:
        loss, init = self._loss(), self._kernel_init()
        torso = torsos.create_torso(self.network, init, noise_scale=self.noise_scale)
        network = ValueNetwork(
            torso, spec.num_actions, loss.outputs_per_action, init, self.dueling, self.noise_scale
        )
        optimizer = create_optimizer(self.optimizer)
        return ValueLearner(spec, network, loss, optimizer, diagnostics, self.double_dqn)


@gin.configurable
@dataclasses.dataclass(frozen=True)
class JaxDQNAgent(_QLearningSettings):
    loss_type: Literal["mse", "huber"] | Callable[[], ValueLoss] = "mse"

    def _loss(self) -> ValueLoss:
        if callable(self.loss_type):
            return self.loss_type()
        return td.TDLoss({"mse": td.squared, "huber": td.huber}[self.loss_type])

    def _kernel_init(self) -> torsos.Initializer:
        return torsos.XAVIER_UNIFORM


@gin.configurable
@dataclasses.dataclass(frozen=True)
class JaxRainbowAgent(_QLearningSettings):
    """C51 with uniform replay and a horizon of 1; Rainbow with priorities and a horizon of 3."""

    replay_scheme: _ReplayScheme = "prioritized"
    num_atoms: Annotated[int, Ge(2), Le(1001)] = 51
    vmin: float | None = None  # By default, -vmax.
    vmax: float = 10.0

    def _loss(self) -> ValueLoss:
        vmin = -self.vmax if self.vmin is None else self.vmin
        if vmin >= self.vmax:
            raise UserError(f"JaxRainbowAgent.vmin ({vmin}) must be below vmax ({self.vmax}).")
        return CategoricalLoss(self.num_atoms, vmin, self.vmax)

    def _kernel_init(self) -> torsos.Initializer:
        return torsos.fan_in_uniform(1 / math.sqrt(3))


@gin.configurable
@dataclasses.dataclass(frozen=True)
class SACAgent(_ValueSettings):
    """Discrete Soft Actor-Critic. It acts at random until it learns, and then by its policy."""

    # Longer returns would have to count the entropy along the way.
    update_horizon: Literal[1] = 1
    epsilon_train: Fraction = 0.0
    epsilon_decay_period: Count = 1
    initial_temperature: Positive = 1.0
    target_entropy_share: Fraction = 0.98  # Of a uniform policy's entropy.

    def _create_learner(self, spec: EnvSpec, diagnostics: bool) -> ValueLearner:
        init = torsos.XAVIER_UNIFORM
        first, second, actor = (
            ValueNetwork(torsos.create_torso(self.network, init), spec.num_actions, 1, init)
            for _ in range(3)
        )
        return SoftLearner(
            spec,
            SoftActorCritic(first, second, actor, self.initial_temperature),
            soft.TwinLoss(),
            create_optimizer(self.optimizer),
            diagnostics,
            target_entropy=self.target_entropy_share * math.log(spec.num_actions),
        )
