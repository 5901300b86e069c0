"""Where the transitions for a measurement come from."""

import math

import numpy as np
from tqdm.auto import tqdm

from dopamine_memento.datasets.reading import Dataset
from dopamine_memento.interfaces import State
from dopamine_memento.interference.settings import Interference
from dopamine_memento.messages import UserError
from dopamine_memento.replay.ring import StepRing
from dopamine_memento.store.checkpoints import Checkpoint
from dopamine_memento.training.setup import Setup, Stream
from dopamine_memento.training.stored_run import StoredRun

# Few lanes, so that each plays far into its episodes.
_LANES = 16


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
        if self.setup.runner.context_fn and not self.settings.context_fn:
            raise UserError("A dataset holds no contexts but scores. Bind Interference.context_fn.")
        ring = StepRing(self.setup.agent.layout, 1, limit + 1, None, "Interference.dataset_steps")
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
        agent.allocate()
        self.checkpoint.fill(agent.experience)
        agent.set_state(self.checkpoint.state("agent"))

    def play(self) -> StepRing:
        setup, rounds = self.setup, math.ceil(self.settings.rollout_steps / _LANES)
        ring = StepRing(setup.agent.layout, _LANES, rounds + 1, None, "Interference.rollout_steps")
        policy, starts = (
            setup.agent.policy(setup.seed(Stream.INTERFERENCE, 1)),
            self.run.start_states(setup),
        )
        with setup.open_training_envs(_LANES) as envs:
            step = envs.restart(setup.seed(Stream.INTERFERENCE, 2), starts)
            ring.add(step, np.zeros(_LANES))
            while ring.rows.stop <= rounds:
                envs.send(policy(step))
                before, (step, _) = step, envs.receive()
                ring.add(step, setup.rewards(before, step))
        return ring
