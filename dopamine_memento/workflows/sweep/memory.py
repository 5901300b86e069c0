"""Estimates a run's host memory, from a trial of its workers and its network's gradient."""

import copy
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil

from dopamine_memento import machine
from dopamine_memento.agents.replay_agent import ReplayAgent
from dopamine_memento.config import gin_files
from dopamine_memento.config.configuration import Config
from dopamine_memento.training.setup import Setup
from dopamine_memento.workflows.sweep.job import Memory

# Python, JAX and compiled code.
_BASE_BYTES = 0.75e9
# The weights themselves, and the copies that saving them makes.
_WEIGHT_COPIES = 3
# An update also holds its batch, dropout's masks and the gradients of its diagnostics.
_UPDATE_OVER_GRADIENT = 1.5
_TRIAL_LANES = 32
_TRIAL_ROUNDS = 10


def weight_bytes(setup: Setup) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(setup.weight_shapes))


def experience_bytes(setup: Setup) -> int:
    steps = min(setup.agent.experience_steps, setup.runner.total_steps)
    return steps * setup.agent.layout.step_bytes


def environment_of(config: Config) -> str:
    bindings = config.bindings.items()
    return repr([item for item in bindings if gin_files.may_shape_the_environment(item[0])])


class Estimator:
    """Keeps its trials, since a sweep's variants mostly share their networks and environments."""

    def __init__(self) -> None:
        self._environments: dict[tuple[str, bool], tuple[float, float]] = {}
        self._gradients: dict[str, int] = {}

    def estimate(self, setup: Setup, config: Config) -> Memory:
        """`config` is the operative one that built `setup`, and must be active."""
        settings = setup.runner
        if (key := (environment_of(config), settings.num_workers == 0)) not in self._environments:
            self._environments[key] = _worker_and_lane_bytes(setup)
        worker, lane = self._environments[key]
        gradient = _lower_gradient(setup)
        if (program := gradient.as_text()) not in self._gradients:
            self._gradients[program] = gradient.compile().memory_analysis().temp_size_in_bytes
        pools = [settings.num_envs, *[settings.num_eval_envs] * bool(settings.evaluation_steps)]
        stored = _WEIGHT_COPIES * weight_bytes(setup) + experience_bytes(setup)
        fixed = _BASE_BYTES + stored + sum(pools) * lane
        learner = _UPDATE_OVER_GRADIENT * self._gradients[program]
        return Memory(fixed, learner, worker, pools, settings.num_workers)


def _lower_gradient(setup: Setup) -> Any:
    """Of the agent's network on one batch."""
    agent = setup.agent
    size = (
        agent.replay.batch_size if isinstance(agent, ReplayAgent) else vars(agent)["minibatch_size"]
    )
    one = agent.blank_inputs()
    batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((size, *x.shape[1:]), x.dtype), one)

    def loss(params: Any, inputs: Any) -> Any:
        return sum(jnp.sum(x**2) for x in agent.apply(params, inputs).values())

    return jax.jit(jax.grad(loss)).lower(agent.weight_shapes.params, batch)


def _worker_and_lane_bytes(setup: Setup) -> tuple[float, float]:
    """From one worker with a single lane, and one with many."""
    trial = copy.copy(setup)
    num_workers = int(setup.runner.num_workers != 0)
    trial.runner = dataclasses.replace(setup.runner, num_workers=num_workers)
    lanes = max(2, min(_TRIAL_LANES, setup.runner.num_envs))
    one, many = _pool_bytes(trial, 1), _pool_bytes(trial, lanes)
    # Without workers, what the game loads only once is counted in the first trial alone.
    lane = max(0, (many - num_workers * one) / (lanes - num_workers))
    # Rounded, so that a resumed sweep finds the same sizes and gives its runs the same cores.
    return round(max(0, one - lane), -7), round(lane, -5)


def _pool_bytes(setup: Setup, num_lanes: int) -> int:
    def in_use() -> int:
        us = psutil.Process()
        return sum(map(machine.private_bytes, [us, *us.children(recursive=True)]))

    machine.release_free_memory()
    rng, before = np.random.default_rng(0), in_use()
    with setup.open_training_envs(num_lanes) as envs:
        envs.restart([0])
        for _ in range(_TRIAL_ROUNDS):
            envs.send(rng.integers(setup.game.spec.num_actions, size=num_lanes))
            envs.receive()
        return in_use() - before
