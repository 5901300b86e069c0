"""Where the transitions for a measurement come from."""

import math
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from dopamine_memento.agents.replay_agent import ReplayAgent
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


class Experience(NamedTuple):
    ring: StepRing
    ids: np.ndarray  # Of the ring's usable transitions.
    notes: State  # For the record of the measurement.


def gather(run: StoredRun, setup: Setup, saved: Checkpoint, settings: Interference) -> Experience:
    """The dataset if there is one, else the agent's replay, else fresh play with its weights."""
    agent, notes = setup.agent, State(source="fresh rollouts")
    if isinstance(agent, ReplayAgent):
        state = saved.state("agent")
        notes = {"source": "replay", "target_age_updates": agent.target_age(state["updates"])}
        if not settings.dataset:
            run.directory.check_replay_remains()
            agent.allocate()
            saved.fill(agent.experience)
            agent.set_state(state)
            return Experience(agent.experience, agent.replay.transition_ids(), notes)
    if settings.dataset:
        dataset = Dataset(settings.dataset, setup.game.spec)
        ring = _read(dataset, setup, settings)
        notes |= {"source": "dataset", "dataset_steps": len(ring.rows) - 1}
        notes["clipped_rewards"] = dataset.rewards_are_clipped
    else:
        ring = _play(run, setup, math.ceil(settings.rollout_steps / _LANES))
    return Experience(ring, ring.transition_ids(ring.rows[:-1]), notes)


def _read(dataset: Dataset, setup: Setup, settings: Interference) -> StepRing:
    if setup.runner.context_fn and not settings.context_fn:
        raise UserError("A dataset holds no contexts but scores. Bind Interference.context_fn.")
    limit = min(settings.dataset_steps, dataset.num_steps or settings.dataset_steps)
    ring = StepRing(setup.agent.layout, 1, limit + 1, None, "Interference.dataset_steps")
    before, steps = None, dataset.steps(setup.agent.stack_size, limit)
    for step in tqdm(steps, unit=" steps", leave=False, disable=None):
        ring.add(step, setup.rewards(before or step, step))
        before = step
    if before is None:
        raise UserError(f"No episode fits into Interference.dataset_steps ({limit:,}).")
    # A new beginning keeps the last episode's returns from reading past its end.
    blank = np.zeros_like(before.observation)
    ring.add(before._replace(observation=blank, is_first=np.ones(1, bool)), np.zeros(1))
    return ring


def _play(run: StoredRun, setup: Setup, rounds: int) -> StepRing:
    """Where the run's training episodes would be."""
    ring = StepRing(setup.agent.layout, _LANES, rounds + 1, None, "Interference.rollout_steps")
    policy = setup.agent.policy(setup.seed(Stream.INTERFERENCE, 1))
    with setup.open_training_envs(_LANES) as envs:
        step = envs.restart(setup.seed(Stream.INTERFERENCE, 2), run.start_states(setup))
        ring.add(step, np.zeros(_LANES))
        for _ in range(rounds):
            envs.send(policy(step))
            before, (step, _) = step, envs.receive()
            ring.add(step, setup.rewards(before, step))
    return ring
