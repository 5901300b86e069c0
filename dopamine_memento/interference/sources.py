"""Where the transitions for a measurement come from."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from dopamine_memento.agents.replay_agent import ReplayAgent
from dopamine_memento.datasets.reading import Dataset
from dopamine_memento.envs.pool import EnvPool
from dopamine_memento.interfaces import Snapshot, State
from dopamine_memento.interference.contexts import Situations
from dopamine_memento.interference.settings import Interference
from dopamine_memento.messages import UserError
from dopamine_memento.replay.ring import StepRing
from dopamine_memento.training.measuring import MatrixSettings
from dopamine_memento.training.setup import Setup

# Few lanes, so that each plays far into its episodes.
PLAYING_LANES = 16


class Experience(NamedTuple):
    ring: StepRing
    ids: np.ndarray  # Of the ring's usable transitions.
    notes: State  # For the record of the measurement.

    def situations(self) -> Situations:
        return Situations(*(self.ring.read(field, self.ids) for field in Situations._fields))


def from_replay(agent: ReplayAgent) -> Experience:
    return Experience(agent.experience, agent.replay.transition_ids(), {"source": "replay"})


def from_dataset(setup: Setup, settings: Interference) -> Experience:
    if setup.runner.context_fn and not settings.context_fn:
        raise UserError("A dataset holds no contexts but scores. Bind Interference.context_fn.")
    if "carry" in setup.agent.layout.extras:
        raise UserError(
            "This agent's outputs depend on a state of its own, such as its option, which a "
            "dataset does not hold. Leave out Interference.dataset, so that it plays."
        )
    assert settings.dataset
    dataset = Dataset(settings.dataset, setup.game.spec)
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
    notes = {"source": "dataset", "dataset_steps": len(ring.rows) - 1}
    notes["clipped_rewards"] = dataset.rewards_are_clipped
    return Experience(ring, ring.transition_ids(ring.rows[:-1]), notes)


def from_play(
    setup: Setup,
    envs: EnvPool,
    start_states: Sequence[Snapshot],
    settings: MatrixSettings,
    seed: Sequence[int],
) -> Experience:
    """Its frames stay on the host, since code is compiled anew for each store on a device."""
    agent, lanes, rewards = setup.agent, envs.num_lanes, setup.rewards
    rounds = math.ceil(settings.rollout_steps / lanes)
    horizon = agent.update_horizon if isinstance(agent, ReplayAgent) else 1
    sized_by = f"{type(settings).__name__}.rollout_steps"
    ring = StepRing(agent.layout, lanes, rounds + horizon, False, sized_by)
    policy, step = agent.policy([*seed, 1]), envs.restart([*seed, 2], start_states)
    carry = policy.carry(lanes)
    ring.add(step, np.zeros(lanes), None if carry is None else {"carry": carry})
    with rewards.borrowed():
        for _ in range(rounds + horizon - 1):
            envs.send(policy(step))
            before, (step, _) = step, envs.receive()
            extras = {name: policy.outputs[name] for name in agent.layout.extras}
            ring.add(step, rewards(before, step), extras)
    return Experience(ring, ring.transition_ids(ring.rows[:rounds]), {"source": "fresh rollouts"})
