"""The hook that measures a run as it trains. It has no state, so a stop changes nothing."""

import math
import time

import jax
import numpy as np

from dopamine_memento.agents.replay_agent import ReplayAgent
from dopamine_memento.interfaces import State
from dopamine_memento.interference import sources
from dopamine_memento.interference.contexts import name_of
from dopamine_memento.interference.matrix import Examples, FrozenLoss, measure_matrix
from dopamine_memento.interference.network_probes import NetworkProbes
from dopamine_memento.interference.partition import (
    check_contexts_are_fixed,
    divide,
    with_fixed_contexts,
)
from dopamine_memento.messages import say
from dopamine_memento.store.records import PROBE_MATRICES
from dopamine_memento.training.hooks import Hook
from dopamine_memento.training.measuring import Probes
from dopamine_memento.training.setup import Setup, Stream
from dopamine_memento.training.training import Training

# The default period, in agent steps. Fresh play makes a measurement cost more.
_STEPS_WITH_A_REPLAY, _STEPS_WITHOUT = 200_000, 1_000_000


class Prober(Hook):
    def __init__(self, setup: Setup, settings: Probes) -> None:
        self._setup, runner = setup, setup.runner
        self._settings = with_fixed_contexts(settings, bool(runner.context_fn))
        check_contexts_are_fixed(self._settings)
        self._has_replay = isinstance(setup.agent, ReplayAgent)
        steps = _STEPS_WITH_A_REPLAY if self._has_replay else _STEPS_WITHOUT
        self._period = settings.period_iterations or math.ceil(steps / runner.training_steps)
        self._loss = FrozenLoss(setup.agent)
        self._network = NetworkProbes(self._loss)

    def start(self, run: Training) -> None:
        if self._period > self._setup.runner.num_iterations:
            say(
                f"This run ends before its first probe, which follows iteration {self._period}. "
                "Lower Probes.period_iterations."
            )
        if not self._has_replay:
            self._envs = self._setup.open_measuring_envs(sources.PLAYING_LANES, beside=run.envs)

    def after_iteration(self, run: Training, metrics: State) -> None:
        if (metrics["iteration"] + 1) % self._period:
            return
        began = time.monotonic()
        setup, settings, agent = self._setup, self._settings, self._setup.agent
        seed = setup.seed(Stream.PROBES, metrics["iteration"])
        if isinstance(agent, ReplayAgent):
            experience = sources.from_replay(agent)
        else:
            starts = [state for state in run.start_states if state]
            experience = sources.from_play(setup, self._envs, starts, settings, seed)
        if not len(experience.ids):
            return
        rng = np.random.default_rng(seed)
        # Accelerators round float32 products by default, which would drown small changes.
        with jax.default_matmul_precision("highest"):
            examples, split = Examples(agent, experience), divide(experience, settings, rng)
            matrices = measure_matrix(self._loss, examples, split, settings, seed)
            measured = self._network.measure(examples, settings.num_states, rng)
        transfer = matrices.pop("transfer")
        for name, region in (("own_change", "diagonal"), ("others_change", "off_diagonal")):
            measured[name] = transfer[region] and float(np.mean(transfer[region]))
        measured["seconds"] = time.monotonic() - began
        metrics |= {f"probe_{name}": value for name, value in measured.items()}
        name = name_of(settings.context_fn or setup.runner.context_fn)
        metrics[PROBE_MATRICES] = matrices | experience.notes | {"context_function": name}
