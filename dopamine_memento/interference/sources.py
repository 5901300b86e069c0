"""Where the transitions for a measurement come from."""

import dataclasses
import itertools
import math

import numpy as np

from dopamine_memento.interfaces import Policy, Step
from dopamine_memento.replay.ring import StepRing
from dopamine_memento.training.checkpoints import Checkpoint
from dopamine_memento.training.loop import train_rounds
from dopamine_memento.training.setup import Setup, Stream
from dopamine_memento.training.stored_run import StoredRun

# Few lanes, so that each plays far into its episodes.
_LANES = 16


class _Recorder:
    """An `Actor` that stores what a fixed policy does."""

    def __init__(self, policy: Policy, ring: StepRing) -> None:
        self._policy = policy
        self._ring = ring

    def act(self, step: Step) -> np.ndarray:
        return self._policy(step)

    def learn(self) -> None:
        """The policy is frozen."""

    def observe(self, step: Step, rewards: np.ndarray) -> None:
        self._ring.add(step, rewards)


@dataclasses.dataclass(frozen=True)
class StoredSources:
    """`Sources` for the agent of `setup`, whose weights came from `checkpoint`."""

    run: StoredRun
    setup: Setup
    checkpoint: Checkpoint
    rollout_steps: int = 0

    def restore_replay(self) -> None:
        agent = self.setup.agent
        agent.allocate(len(self.run.directory.start_state_paths()))
        self.checkpoint.fill(agent.experience)
        agent.set_state(self.checkpoint.state("agent"))

    def play(self) -> StepRing:
        setup, rounds = self.setup, math.ceil(self.rollout_steps / _LANES)
        starts = self.run.start_states(setup)
        ring = StepRing(
            setup.game.spec,
            setup.agent.stack_size,
            _LANES,
            rounds + 1,
            len(starts),
            sized_by="Interference.rollout_steps",
        )
        recorder = _Recorder(setup.agent.policy(setup.seed(Stream.INTERFERENCE, 1)), ring)
        with setup.open_training_envs(_LANES) as envs:
            ring.add(envs.restart(setup.seed(Stream.INTERFERENCE, 2), starts), np.zeros(_LANES))
            for _ in itertools.islice(train_rounds(envs, recorder, setup.rewards), rounds):
                pass
        return ring
