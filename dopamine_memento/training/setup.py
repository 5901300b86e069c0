"""Builds the parts of a run from the active gin configuration, without starting anything."""

import dataclasses
import enum
import math
from collections.abc import Callable, Sequence
from typing import Annotated, Literal, cast

import gin
import gymnasium
import jax
import numpy as np
from annotated_types import Ge, Gt, Le

from dopamine_memento import devices
from dopamine_memento.agents import create_agent
from dopamine_memento.envs import checks, minatar, procgen, tasks  # noqa: F401 (gin names)
from dopamine_memento.envs.atari import create_atari_environment
from dopamine_memento.envs.gym import GymGame
from dopamine_memento.envs.lane import LaneSettings
from dopamine_memento.envs.pool import REPLY_TIMEOUT_SECONDS, EnvPool
from dopamine_memento.interfaces import (
    Agent,
    AgentContext,
    Count,
    CountOrZero,
    Game,
    Positive,
    Tree,
)
from dopamine_memento.messages import UserError, ignore
from dopamine_memento.rewards import cts, no_op  # noqa: F401 (registers their gin names)
from dopamine_memento.rewards.transforms import RewardChain, TransformFactory
from dopamine_memento.training.learning_check import LearningCheck

_LaneCount = Annotated[int, Ge(1), Le(4096)]


class Stream(enum.IntEnum):
    """The independent random streams that one seed gives."""

    AGENT = 1
    TRAINING_LANES = 2
    EVALUATION = 3
    START_STATES = 4
    SCORING = 5
    INTERFERENCE = 6


@gin.configurable("Runner")
@dataclasses.dataclass(frozen=True)
class RunSettings:
    """Steps are agent steps, summed over all lanes."""

    create_environment_fn: Callable[[], Game | gymnasium.Env] = create_atari_environment
    num_iterations: Count = 200
    training_steps: Count = 250_000
    evaluation_steps: CountOrZero = 125_000
    max_steps_per_episode: Count = 27_000
    clip_rewards: bool = True
    reward_transforms: Sequence[TransformFactory] = ()
    seed: CountOrZero = 0
    num_envs: _LaneCount = 32
    num_eval_envs: _LaneCount = 16
    num_workers: CountOrZero | None = None
    worker_timeout_seconds: Annotated[float, Gt(0), Le(1e6)] = REPLY_TIMEOUT_SECONDS
    step_budget: Count | None = None
    time_budget_seconds: Positive | None = None
    # Every so many iterations, the weights are kept for good.
    keep_policy_period: Count | None = None
    # So many steps of training are recorded with JAX's profiler, once the agent is learning.
    profile_steps: CountOrZero = 0
    learning_check: Callable[[], LearningCheck] | None = None

    @property
    def planned_steps(self) -> int:
        return self.num_iterations * self.training_steps

    @property
    def total_steps(self) -> int:
        return min(self.planned_steps, self.step_budget or self.planned_steps)

    def __post_init__(self) -> None:
        for name in ("training_steps", "step_budget"):
            if (steps := getattr(self, name)) is not None and steps < self.num_envs:
                raise UserError(
                    f"Runner.{name} ({steps}) is less than one round of Runner.num_envs "
                    f"({self.num_envs})."
                )


@gin.configurable
def create_runner(
    schedule: Literal[
        "continuous_train_and_eval", "continuous_train"
    ] = "continuous_train_and_eval",
) -> RunSettings:
    settings = RunSettings()
    if schedule == "continuous_train" and settings.evaluation_steps:
        reason = "bind create_runner.schedule = 'continuous_train_and_eval' too"
        ignore("Runner", "evaluation_steps", because=reason)
        return dataclasses.replace(settings, evaluation_steps=0)
    return settings


def create_game(settings: RunSettings) -> Game:
    game = settings.create_environment_fn()
    if isinstance(game, gymnasium.Env):
        game.close()
        return GymGame(cast(Callable[[], gymnasium.Env], settings.create_environment_fn))
    if not hasattr(game, "open"):
        raise UserError(
            f"Runner.create_environment_fn returned {type(game).__name__}, not an environment."
        )
    return game


class Setup:
    """`stage` is 0, or a Memento agent's place in its chain; each stage has its own noise."""

    def __init__(self, stage: int = 0, skip_exploration: bool = False) -> None:
        devices.enable_compilation_cache()
        self.stage = stage
        self.settings = settings = create_runner()
        self.check = settings.learning_check() if settings.learning_check else None
        if self.check and not settings.evaluation_steps:
            raise UserError("Runner.learning_check needs evaluation; see create_runner.schedule.")
        self.game = create_game(settings)
        spec = self.game.spec
        if settings.max_steps_per_episode > (limit := spec.max_episode_steps or math.inf):
            reason = f"{spec.game} itself ends an episode after {limit:,} steps"
            ignore("Runner", "max_steps_per_episode", because=reason)
        context = AgentContext(spec, settings.num_envs, self.seed(Stream.AGENT), skip_exploration)
        self.agent: Agent = create_agent(context)
        transforms = [create(spec) for create in settings.reward_transforms]
        self.rewards = RewardChain(transforms, settings.clip_rewards)

    @property
    def weights(self) -> Tree:
        """All that has been learned: what checkpoints save, and what a Memento agent inherits."""
        return {"agent": self.agent.weights, "rewards": self.rewards.weights}

    @weights.setter
    def weights(self, weights: Tree) -> None:
        self.agent.weights = weights["agent"]
        self.rewards.weights = weights["rewards"]

    def check_environment(self, launches: bool) -> None:
        """Tries what training will rely on; with `launches`, also what Memento will.

        The built-in games need no trial, since their tests cover the same ground.
        """
        if not isinstance(self.game, GymGame):
            return
        spec = self.game.spec
        has_convolutions = any(np.ndim(leaf) >= 4 for leaf in jax.tree.leaves(self.agent.weights))
        if has_convolutions:
            self.game.observations.check_layout(spec.game, spec.frame_shape)
        checks.check_lanes(self.game)
        if launches:
            checks.check_launches(self.game)

    def seed(self, stream: Stream, number: int = 0) -> list[int]:
        return [self.settings.seed, self.stage, int(stream), number]

    def open_training_envs(self, num_lanes: int | None = None) -> EnvPool:
        lane = self._lane_settings(capture_plateaus=True)
        return self._open_pool(lane, num_lanes or self.settings.num_envs)

    def open_evaluation_envs(self) -> EnvPool:
        lane = self._lane_settings(for_evaluation=True)
        return self._open_pool(lane, self.settings.num_eval_envs)

    def open_trial_envs(self, num_lanes: int, max_steps: int) -> EnvPool:
        """For a few short episodes, which would not repay the start of workers."""
        lane = dataclasses.replace(self._lane_settings(), max_episode_steps=max_steps)
        return EnvPool(lane, num_lanes, num_workers=0)

    def _open_pool(self, lane: LaneSettings, num_lanes: int) -> EnvPool:
        settings = self.settings
        return EnvPool(lane, num_lanes, settings.num_workers, settings.worker_timeout_seconds)

    def _lane_settings(self, **purpose: bool) -> LaneSettings:
        limit = self.settings.max_steps_per_episode
        return LaneSettings(self.game, self.agent.stack_size, limit, **purpose)
