"""The real training loop and replay, against stand-ins for an accelerator and its workers.

It shows whether the host would keep such a machine busy, and is no measurement of one.
"""

import itertools
import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dopamine_memento.agents.replay_agent import ReplayAgent
from dopamine_memento.config.configuration import Config
from dopamine_memento.interfaces import Episode, Step, Tree
from dopamine_memento.networks.inputs import Outputs
from dopamine_memento.training.loop import train_rounds
from dopamine_memento.training.setup import Setup
from dopamine_memento.workflows.benchmark.parts import random_play
from dopamine_memento.workflows.benchmark.timing import Row, game_binding, rate

# In seconds. docs/speed.md says which of these were measured, and which are assumed.
_UPDATE_BY_BATCH_SIZE = {32: 0.22e-3, 256: 0.434e-3}
_ACTING = 0.1e-3
_LAUNCH, _FETCH = 0.2e-3, 0.05e-3
_EMULATOR_STEP, _MESSAGE = 1 / 3400, 13e-6
_WORKERS = 14
_TARGETS = {32: 14_000, 256: 28_000}
_RECORDED_STEPS = 3200
_UNRECORDED_ROUNDS = 300  # At first, all lanes begin their episodes together.


def _wait_until(moment: float) -> None:
    while time.perf_counter() < moment:  # Sleeping would overshoot.
        pass


def _spend(seconds: float) -> None:
    _wait_until(time.perf_counter() + seconds)


class _Pending:
    """An array that the host must wait for."""

    def __init__(self, value: np.ndarray, ready_at: float) -> None:
        self._value, self._ready_at = value, ready_at

    def copy_to_host_async(self) -> None:
        pass

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        _wait_until(self._ready_at)
        _spend(_FETCH)
        return self._value


class _Device:
    """Does its work in the order of the launches, none of which waits for it."""

    def __init__(self) -> None:
        self._free_at, self._rng = 0.0, np.random.default_rng(0)

    def _launch(self, seconds: float) -> float:
        _spend(_LAUNCH)
        self._free_at = max(self._free_at, time.perf_counter()) + seconds
        return self._free_at

    def act(self, params: Tree, inputs: Tree) -> Outputs:
        return Outputs(action=_Pending(np.zeros(len(inputs.is_first), int), self._launch(_ACTING)))

    def update_block(self, weights: Tree, batches: Tree, states: Tree) -> tuple[Tree, Tree]:
        count, size = batches.action.shape
        done = self._launch(count * _UPDATE_BY_BATCH_SIZE[size])
        losses = self._rng.random((count, size), np.float32)
        return weights, (_Pending(losses, done), {"loss": _Pending(losses[:, 0], done)})


class _Workers:
    """Plays back real steps, each as late as workers with a core apiece would give it."""

    def __init__(self, recording: Sequence[Step]) -> None:
        self._steps, self._ready_at = itertools.cycle(recording), 0.0

    def send(self, actions: np.ndarray) -> None:
        _spend(_WORKERS * _MESSAGE)
        self._ready_at = time.perf_counter() + math.ceil(len(actions) / _WORKERS) * _EMULATOR_STEP

    def receive(self, borrow: bool) -> tuple[Step, list[Episode]]:
        _wait_until(self._ready_at)
        _spend(_WORKERS * _MESSAGE)
        return self.current_step(borrow), []

    def current_step(self, borrow: bool = False) -> Step:
        stacks, *fields = next(self._steps)
        return Step(stacks if borrow else stacks.copy(), *(field.copy() for field in fields))


def training(game: str, seconds: float, scratch: Path, *files: str) -> Iterator[Row]:
    bindings = [game_binding(game), "min_replay_history = 2000", "epsilon_decay_period = 1"]
    bindings += ["replay_capacity = 100_000", "ReplayBuffer.frames_on_device = True"]
    # The network never runs, but its weights are copied for real.
    bindings += ["create_torso.width = 0.01", "NatureTorso.dense_units = 1"]
    with Config().extend([f"atari/{name}.gin" for name in files], bindings).active():
        setup = Setup()
    with setup.open_training_envs() as envs:
        play = random_play(setup, envs)
        first_step = next(play)
        last_round = _UNRECORDED_ROUNDS + _RECORDED_STEPS // envs.num_lanes
        workers: Any = _Workers(list(itertools.islice(play, _UNRECORDED_ROUNDS, last_round)))
    agent, device = setup.agent, _Device()
    assert isinstance(agent, ReplayAgent)
    vars(agent).update(_act=device.act, update_block=device.update_block)
    agent.allocate()
    agent.observe(first_step, np.zeros(setup.runner.num_envs))
    rounds = train_rounds(workers, agent, setup.rewards)
    while agent.steps < agent.experience_steps:  # As for most of a run, no memory is new.
        next(rounds)
    speed, target = rate(lambda: next(rounds)[0], seconds), _TARGETS[agent.replay.batch_size]
    yield Row(f"SIMULATED training, {' + '.join(files)}", speed, "steps/s", target, "the aim")
