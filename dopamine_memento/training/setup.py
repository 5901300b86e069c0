"""Builds the parts of a run from the active gin configuration, without starting anything."""

import dataclasses
import enum
import math
from collections.abc import Callable
from typing import cast

import gin
import gymnasium

from dopamine_memento import devices
from dopamine_memento.agents import create_agent
from dopamine_memento.agents.agent import Agent, RunSpec, Weights
from dopamine_memento.agents.replay_agent import ReplayAgent
from dopamine_memento.envs import checks, minatar, procgen, tasks  # noqa: F401 (gin names)
from dopamine_memento.envs.gym import GymGame
from dopamine_memento.envs.lane import LaneSettings
from dopamine_memento.envs.pool import EnvPool
from dopamine_memento.interfaces import EnvSpec, Game, Tree
from dopamine_memento.messages import UserError, ignore
from dopamine_memento.rewards import cts, no_op  # noqa: F401 (gin names)
from dopamine_memento.rewards.transforms import RewardChain
from dopamine_memento.store.weights import AVERAGE
from dopamine_memento.training.measuring import Probes
from dopamine_memento.training.remedies import Remedies
from dopamine_memento.training.runner import Runner, create_runner


class Stream(enum.IntEnum):
    """The independent random streams that one seed gives."""

    AGENT = 1
    TRAINING_LANES = 2
    EVALUATION = 3
    START_STATES = 4
    SCORING = 5
    INTERFERENCE = 6
    HOOKS = 7
    PROBES = 8

    def seed(self, runner: Runner, stage: int, number: int = 0) -> list[int]:
        return [runner.seed, stage, int(self), number]


def create_game(runner: Runner) -> Game:
    game = runner.create_environment_fn()
    if isinstance(game, gymnasium.Env):
        game.close()
        return GymGame(cast(Callable[[], gymnasium.Env], runner.create_environment_fn))
    if not hasattr(game, "open"):
        raise UserError(
            f"Runner.create_environment_fn returned {type(game).__name__}, not an environment."
        )
    return game


def build_agent(runner: Runner, spec: EnvSpec, stage: int, skip_exploration: bool = False) -> Agent:
    devices.enable_compilation_cache()
    seed, has_context = Stream.AGENT.seed(runner, stage), bool(runner.context_fn)
    run = RunSpec(spec, runner.num_envs, seed, has_context, skip_exploration, Remedies().wrappers)
    return create_agent(run)


class Setup:
    """`stage` is 0, or a Memento agent's place in its chain; each stage has its own noise."""

    def __init__(self, stage: int = 0, skip_exploration: bool = False) -> None:
        self.stage = stage
        self.runner = runner = create_runner()
        self.check = runner.learning_check() if runner.learning_check else None
        if self.check and not runner.evaluation_steps:
            raise UserError("Runner.learning_check needs evaluation; see create_runner.schedule.")
        self.remedies = Remedies()
        self.probes = Probes() if gin.get_bindings("Probes") else None
        self.game = create_game(runner)
        spec, limit = self.game.spec, runner.max_steps_per_episode
        if limit > (spec.max_episode_steps or math.inf):
            reason = f"{spec.game} itself ends an episode after {spec.max_episode_steps:,} steps"
            ignore("Runner", "max_steps_per_episode", because=reason)
        self.agent = build_agent(runner, spec, stage, skip_exploration)
        if self.probes and isinstance(self.agent, ReplayAgent):
            ignore("Probes", "rollout_steps", because="this agent has a replay")
        self.lane = LaneSettings(self.game, self.agent.stack_size, limit, runner.context_fn)
        transforms = [create(spec) for create in runner.reward_transforms]
        self.rewards = RewardChain(transforms, runner.clip_rewards)

    def for_training(self) -> "Setup":
        """Adds the parts that a trained agent can do without, as they may need files of theirs."""
        self.agent.add_loss_terms()
        self.hooks = [create() for create in self.runner.hooks]
        return self

    @property
    def weights(self) -> Tree:
        """All that has been learned: what checkpoints save, and what a Memento agent inherits."""
        return self._with_the_rest(self.agent.weights, self.agent.average)

    @weights.setter
    def weights(self, weights: Tree) -> None:
        self.agent.weights, self.rewards.weights = weights["agent"], weights["rewards"]
        self.agent.average = weights[AVERAGE]
        if self.agent.reward_moments is not None:
            self.agent.reward_moments[:] = weights["reward_moments"]

    @property
    def weight_shapes(self) -> Tree:
        """The same, without initialising the network."""
        return self._with_the_rest(self.agent.weight_shapes)

    def check_environment(self, launches: bool) -> None:
        """Tries what training will rely on; with `launches`, also what Memento will.

        The built-in games need no trial, since their tests cover the same ground.
        """
        if not isinstance(self.game, GymGame):
            return
        if not self.agent.is_dense:
            self.game.observations.check_layout(self.game.spec.game, self.game.spec.frame_shape)
        checks.check_lanes(self.game)
        if launches:
            checks.check_launches(self.game)

    def seed(self, stream: Stream, number: int = 0) -> list[int]:
        return stream.seed(self.runner, self.stage, number)

    def open_training_envs(self, num_lanes: int | None = None) -> EnvPool:
        return self._open_pool(num_lanes or self.runner.num_envs, capture_plateaus=True)

    def open_measuring_envs(self, num_lanes: int, beside: EnvPool | None = None) -> EnvPool:
        """They play as those of training do, and keep no plateaus."""
        return self._open_pool(num_lanes, beside)

    def open_evaluation_envs(
        self, num_lanes: int | None = None, beside: EnvPool | None = None
    ) -> EnvPool:
        return self._open_pool(num_lanes or self.runner.num_eval_envs, beside, for_evaluation=True)

    def _open_pool(self, num_lanes: int, beside: EnvPool | None = None, **purpose: Tree) -> EnvPool:
        lane, runner = dataclasses.replace(self.lane, **purpose), self.runner
        return EnvPool(lane, num_lanes, runner.num_workers, runner.worker_timeout_seconds, beside)

    def _with_the_rest(self, agent: Weights, average: Tree = None) -> Tree:
        return {
            "agent": agent,
            "rewards": self.rewards.weights,
            "reward_moments": self.agent.reward_moments,
            AVERAGE: (average or agent.params) if self.remedies.average else None,
        }
