"""The frames, time and disk that a diagnosis will take."""

import math
import time

import numpy as np
import pandas as pd

from dopamine_memento.agents.exploration import identity_epsilon
from dopamine_memento.agents.replay_agent import ReplayAgent
from dopamine_memento.replay.ring import rings_released
from dopamine_memento.store.checkpoints import NUM_KEPT
from dopamine_memento.training.loop import train_rounds
from dopamine_memento.training.setup import Setup
from dopamine_memento.workflows.diagnosis.plan import Plan
from dopamine_memento.workflows.diagnosis.settings import STANDARD
from dopamine_memento.workflows.sweep import memory, sizing

_TRIAL_SECONDS = 2


def estimate(plan: Plan) -> pd.DataFrame:
    """A row for the parent and for each fork. Its minutes leave out scoring and starting up."""
    fork_steps = math.prod(plan.fork_length(plan.parent_steps))
    runs = {"parent": (plan.parent, 1, 0 if plan.existing else plan.parent_steps)}
    runs |= {x: (t.config, plan.settings.replicates, fork_steps) for x, t in plan.trials.items()}
    rows, speeds, share = [], {}, None
    for name, (config, count, steps) in runs.items():
        with config.active(), rings_released():
            setup = Setup().for_training()
            share = share or sizing.compressed_share(setup.game)
            # A fork writes only its own steps, and holds links to those of its parent.
            replay = min(steps, setup.agent.experience_steps) * setup.agent.layout.step_bytes
            disk = (NUM_KEPT + 1) * memory.weight_bytes(setup) + share * replay
            # Of the standard forks, only those with another network take another time.
            work = tuple(setup.remedies.wrappers) if name in ("parent", *STANDARD) else name
            if work not in speeds:
                speeds[work] = _steps_per_second(setup)
        rows.append(
            {
                "run": name,
                "replicates": count,
                "frames": count * steps * setup.game.spec.frames_per_step,
                "minutes": count * steps / speeds[work] / 60,
                "disk_gb": count * disk / 1e9,
            }
        )
    return pd.DataFrame(rows)


def _steps_per_second(setup: Setup) -> float:
    """From one update to another, once they have compiled."""
    agent = setup.agent
    if isinstance(agent, ReplayAgent):
        vars(agent).update(min_replay_history=0, epsilon_fn=identity_epsilon)
    agent.allocate()
    with setup.open_training_envs() as envs:
        agent.observe(envs.restart([0]), np.zeros(envs.num_lanes))
        rounds = train_rounds(envs, agent, setup.rewards)

        def steps_to_next_update() -> int:
            updates, steps = agent.updates, 0
            while agent.updates == updates:
                steps += next(rounds)[0]
            return steps

        steps_to_next_update()
        if isinstance(agent, ReplayAgent):  # Its first greedy action may come later.
            steps_to_next_update()
        began, steps = time.monotonic(), 0
        while time.monotonic() - began < _TRIAL_SECONDS:
            steps += steps_to_next_update()
        return steps / (time.monotonic() - began)
