"""The rollout loop that every agent runs on."""

from collections.abc import Generator

import numpy as np

from dopamine_memento.interfaces import Actor, Episode, VectorEnv
from dopamine_memento.rewards.transforms import RewardChain

Rounds = Generator[tuple[int, list[Episode]], None, None]


def train_rounds(envs: VectorEnv, agent: Actor, rewards: RewardChain) -> Rounds:
    """Yields each round's agent steps and finished episodes. Between rounds, all can be saved."""
    step = envs.current_step()
    while True:
        envs.send(agent.act(step))
        agent.learn()
        before, (step, episodes) = step, envs.receive()
        agent.observe(step, rewards(before, step))
        yield int(np.count_nonzero(~step.is_first)), episodes
