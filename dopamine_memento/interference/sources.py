"""Where the transitions for a measurement come from."""

import itertools
import math

import numpy as np
from tqdm.auto import tqdm

from dopamine_memento.datasets.reading import Dataset
from dopamine_memento.interfaces import Policy, State, Step
from dopamine_memento.interference.settings import Interference
from dopamine_memento.messages import UserError
from dopamine_memento.replay.ring import StepRing
from dopamine_memento.training.checkpoints import Checkpoint
from dopamine_memento.training.loop import train_rounds
from dopamine_memento.training.setup import Setup, Stream
from dopamine_memento.training.stored_run import StoredRun

# Few lanes, so that each plays far into its episodes.
_LANES = 16
# A dataset does not say how many start states its run had; by default that is at most 100.
_MAX_OPENINGS = 1000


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


class StoredSources:
    """`Sources` for the agent of `setup`, whose weights came from `checkpoint`."""

    def __init__(
        self, run: StoredRun, setup: Setup, checkpoint: Checkpoint, settings: Interference
    ) -> None:
        self.run = run
        self.setup = setup
        self.checkpoint = checkpoint
        self.settings = settings
        self.notes: State = {}  # For the record of the measurement.

    @property
    def updates(self) -> int:
        return self.checkpoint.state("agent")["updates"]

    def dataset(self) -> StepRing | None:
        if self.settings.dataset is None:
            return None
        spec, stack_size = self.setup.game.spec, self.setup.agent.stack_size
        dataset = Dataset(self.settings.dataset, spec)
        limit = min(self.settings.dataset_steps, dataset.num_steps or self.settings.dataset_steps)
        ring = StepRing(
            spec, stack_size, 1, limit + 1, _MAX_OPENINGS, sized_by="Interference.dataset_steps"
        )
        before = None
        for step in tqdm(
            dataset.steps(stack_size, limit), unit=" steps", leave=False, disable=None
        ):
            ring.add(step, self.setup.rewards(before or step, step))
            before = step
        if before is None:
            raise UserError(f"No episode fits into Interference.dataset_steps ({limit:,}).")
        # A new beginning keeps the last episode's returns from reading past its end.
        blank = np.zeros_like(before.observation)
        ring.add(before._replace(observation=blank, is_first=np.ones(1, bool)), np.zeros(1))
        self.notes = {
            "source": "dataset",
            "dataset_steps": len(ring.rows) - 1,
            "clipped_rewards": dataset.rewards_are_clipped,
        }
        return ring

    def restore_replay(self) -> None:
        self.run.directory.check_replay_remains()
        agent = self.setup.agent
        agent.allocate(len(self.run.directory.start_state_paths()))
        self.checkpoint.fill(agent.experience)
        agent.set_state(self.checkpoint.state("agent"))

    def play(self) -> StepRing:
        setup, rounds = self.setup, math.ceil(self.settings.rollout_steps / _LANES)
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
