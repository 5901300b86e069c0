"""The settings of a run, under Dopamine's gin names."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Annotated, Literal

import gin
import gymnasium
from annotated_types import Ge, Gt, Le

from dopamine_memento.envs.atari import create_atari_environment
from dopamine_memento.envs.pool import REPLY_TIMEOUT_SECONDS
from dopamine_memento.interfaces import ContextFunction, Count, CountOrZero, Game, Positive
from dopamine_memento.messages import UserError, ignore
from dopamine_memento.rewards.transforms import TransformFactory
from dopamine_memento.training.hooks import Hook
from dopamine_memento.training.learning_check import LearningCheck

_LaneCount = Annotated[int, Ge(1), Le(4096)]


@gin.configurable
@dataclasses.dataclass(frozen=True)
class Runner:
    """Steps are agent steps, summed over all lanes.

    Args:
        create_environment_fn: Returns a built-in game, or a new `gymnasium.Env` at each call.
        num_iterations: How often the run trains, evaluates, logs and saves.
        training_steps: The steps of training in an iteration.
        evaluation_steps: An evaluation starts episodes until it has played so many steps.
        max_steps_per_episode: A time limit, which is not terminal.
        clip_rewards: Whether the agent learns from rewards clipped to [-1, 1].
        reward_transforms: Subclasses of `RewardTransform`, which apply in order.
        context_fn: From a `Moment` to a number that rises as a game goes on; by default, the score.
        hooks: Subclasses of `Hook`, which are called in order.
        seed: Decides every random stream.
        num_envs: The lanes of training, each of which plays its own game.
        num_eval_envs: The lanes of evaluation.
        num_workers: The processes that play the lanes; 0 plays them in this one.
        worker_timeout_seconds: How long a worker may be silent.
        step_budget: Ends training before it would pass so many steps.
        time_budget_seconds: Ends training after so much of it.
        keep_policy_period: Every so many iterations, the weights are kept for good.
        profile_steps: The steps that JAX's profiler records, once the agent is learning.
        learning_check: Ends the run when it passes, and fails it if it never does.
    """

    create_environment_fn: Callable[[], Game | gymnasium.Env] = create_atari_environment
    num_iterations: Count = 200
    training_steps: Count = 250_000
    evaluation_steps: CountOrZero = 125_000
    max_steps_per_episode: Count = 27_000
    clip_rewards: bool = True
    reward_transforms: Sequence[TransformFactory] = ()
    context_fn: ContextFunction | None = None
    hooks: Sequence[Callable[[], Hook]] = ()
    seed: CountOrZero = 0
    num_envs: _LaneCount = 32
    num_eval_envs: _LaneCount = 16
    num_workers: CountOrZero | None = None
    worker_timeout_seconds: Annotated[float, Gt(0), Le(1e6)] = REPLY_TIMEOUT_SECONDS
    step_budget: Count | None = None
    time_budget_seconds: Positive | None = None
    keep_policy_period: Count | None = None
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


_Schedule = Literal["continuous_train_and_eval", "continuous_train"]


@gin.configurable
def create_runner(schedule: _Schedule = "continuous_train_and_eval") -> Runner:
    """With a `schedule` of 'continuous_train', the run does not evaluate."""
    runner = Runner()
    if schedule == "continuous_train" and runner.evaluation_steps:
        reason = "bind create_runner.schedule = 'continuous_train_and_eval' too"
        ignore("Runner", "evaluation_steps", because=reason)
        return dataclasses.replace(runner, evaluation_steps=0)
    return runner
