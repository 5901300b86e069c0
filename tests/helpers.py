"""Small configurations and stand-ins that several test files share."""

import copy
import functools
import hashlib
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from dopamine_memento.config.configuration import Config
from dopamine_memento.envs.gym import GymGame
from dopamine_memento.envs.lane import LaneSettings
from dopamine_memento.envs.pool import EnvPool
from dopamine_memento.interfaces import Step
from dopamine_memento.store.log_reading import read_metrics, read_rows
from dopamine_memento.store.run_directory import RunDirectory
from dopamine_memento.training.loop import train_rounds
from dopamine_memento.training.setup import Setup

ROOT = Path(__file__).parents[1]
SMALL_RAINBOW = ["atari/rainbow.gin", "atari/small.gin"]

# A Breakout run of a few seconds that still learns, wraps its replay and finishes episodes.
TINY_ATARI = [
    "create_atari_environment.game_name = 'Breakout'",
    "AtariPreprocessing.screen_size = 20",
    "Runner.num_iterations = 2",
    "Runner.training_steps = 500",
    "Runner.max_steps_per_episode = 90",
    "Runner.num_envs = 8",
    "Runner.num_eval_envs = 2",
    "Runner.num_workers = 0",
    "JaxRainbowAgent.min_replay_history = 200",
    "JaxRainbowAgent.target_update_period = 200",
    "JaxRainbowAgent.epsilon_decay_period = 1000",
    "ReplayBuffer.max_capacity = 700",
    "ReplayBuffer.batch_size = 8",
]


def task_bindings(task, agent="JaxDQNAgent", **overrides):
    """An MLP agent on a small task. In `overrides`, `Runner__seed` means `Runner.seed`."""
    name = {"JaxDQNAgent": "jax_dqn", "JaxRainbowAgent": "jax_rainbow"}[agent]
    return [
        f"Runner.create_environment_fn = @{task}",
        "create_runner.schedule = 'continuous_train'",
        "Runner.num_iterations = 2",
        "Runner.training_steps = 400",
        "Runner.max_steps_per_episode = 12",
        "Runner.num_envs = 8",
        "Runner.num_workers = 0",
        "ReplayBuffer.max_capacity = 5000",
        "create_optimizer.learning_rate = 2e-3",
        f"create_agent.agent_name = '{name}'",
        f"{agent}.network = @MLPTorso",
        "MLPTorso.hidden_units = (32,)",
        f"{agent}.stack_size = 1",
        f"{agent}.min_replay_history = 200",
        f"{agent}.target_update_period = 160",
        f"{agent}.epsilon_decay_period = 1000",
        *_as_bindings(overrides),
    ]


def started(bindings, files=()):
    """An agent, and the generator of its training rounds."""
    with Config().extend(files, bindings).active():
        setup = Setup().for_training()
    setup.agent.allocate()
    envs = setup.open_training_envs()
    setup.agent.observe(envs.restart([0]), np.zeros(envs.num_lanes))
    return setup.agent, train_rounds(envs, setup.agent, setup.rewards)


def policy_bindings(task, agent="ppo", **overrides):
    """The same for PPO or PPG."""
    return [
        *task_bindings(task)[:7],
        "create_optimizer.learning_rate = 3e-3",
        f"create_agent.agent_name = '{agent}'",
        "PPOAgent.network = @MLPTorso",
        "MLPTorso.hidden_units = (32,)",
        "PPOAgent.rollout_steps = 16",
        "PPOAgent.minibatch_size = 64",
        "PPOAgent.gamma = 0.8",
        *(["AuxiliaryPhase.period_rollouts = 4"] if agent == "ppg" else []),
        *_as_bindings(overrides),
    ]


def _as_bindings(overrides):
    return [f"{key.replace('__', '.')} = {value!r}" for key, value in overrides.items()]


def open_pool(game, num_lanes=1, stack_size=1, limit=1000, num_workers=0):
    game = game if hasattr(game, "open") else GymGame(functools.partial(copy.deepcopy, game))
    settings = LaneSettings(game, stack_size, limit, capture_plateaus=True)
    return EnvPool(settings, num_lanes, num_workers)


def advance(envs, actions):
    envs.send(np.broadcast_to(actions, envs.num_lanes))
    return envs.receive()


def make_step(observation, **fields):
    """A `Step` whose context is its score, and whose other fields are zero."""
    if "score" in fields:
        fields.setdefault("context", fields["score"])
    zeros = {
        name: np.zeros(len(observation), bool if name.startswith("is_") else int)
        for name in Step._fields[1:]
    }
    return Step(np.asarray(observation), **zeros | {k: np.asarray(v) for k, v in fields.items()})


def results(path):
    """A run's logs, less its timings."""
    directory = RunDirectory(path)
    metrics = [
        {key: value for key, value in row.items() if "second" not in key}
        for row in read_metrics(directory)
    ]
    return metrics, read_rows(directory.episodes)


def fingerprint(path):
    return {
        str(file.relative_to(path)): hashlib.md5(file.read_bytes()).hexdigest()
        for file in path.rglob("*")
        if file.is_file()
    }


def command_line(command, base_dir, gin_files=(), bindings=()):
    return [
        command,
        f"--base_dir={base_dir}",
        *(f"--gin_files={name}" for name in gin_files),
        *(f"--gin_bindings={binding}" for binding in bindings),
    ]


def run_python(*arguments, **options):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, **options
    )


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
