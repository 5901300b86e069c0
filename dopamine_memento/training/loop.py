"""The rollout loop that every agent runs on."""

import contextlib
from collections.abc import Generator
from pathlib import Path

import jax
import numpy as np

from dopamine_memento.agents.agent import Agent
from dopamine_memento.envs.pool import EnvPool
from dopamine_memento.interfaces import Episode
from dopamine_memento.messages import say
from dopamine_memento.rewards.transforms import RewardChain

Rounds = Generator[tuple[int, list[Episode]]]


def train_rounds(envs: EnvPool, agent: Agent, rewards: RewardChain) -> Rounds:
    """Yields each round's agent steps and finished episodes. Between rounds, all can be saved."""
    # The lanes would stand still while their stacks were copied.
    step, borrow = envs.current_step(), not rewards.reads_frames
    while True:
        for actions in agent.select_actions(step):
            envs.send(actions)
        agent.learn()
        before, (step, episodes) = step, envs.receive(borrow)
        agent.observe(step, rewards(before, step))
        yield int(np.count_nonzero(~step.is_first)), episodes


def profiled(rounds: Rounds, agent: Agent, num_steps: int, directory: Path) -> Rounds:
    """Passes `rounds` on, and records `num_steps` of them once the first updates have compiled."""
    first_updates = agent.updates
    while agent.updates == first_updates:
        yield next(rounds)
    with contextlib.ExitStack() as recording:
        recording.callback(say, f"Wrote a profile to {directory}.")
        recording.enter_context(jax.profiler.trace(directory))
        while num_steps > 0:
            played = next(rounds)
            num_steps -= played[0]
            yield played
    yield from rounds
