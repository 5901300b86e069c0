"""Records a JAX profile of training, for TensorBoard or Perfetto."""

import contextlib
from pathlib import Path

import jax

from dopamine_memento.interfaces import Agent
from dopamine_memento.messages import say
from dopamine_memento.training.loop import Rounds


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
