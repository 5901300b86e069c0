"""Agents that were trained elsewhere, as Memento parents and frozen controls."""

import uuid
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from dopamine_memento.config.configuration import Config
from dopamine_memento.interfaces import Step
from dopamine_memento.memento import plateaus
from dopamine_memento.memento.inheritance import FOUND_PLATEAUS
from dopamine_memento.messages import UserError
from dopamine_memento.policies.policy import TrainedPolicy
from dopamine_memento.store import logs, storage
from dopamine_memento.store.run_directory import RunDirectory, check_unclaimed, locked
from dopamine_memento.training.evaluation import PolicyFactory, play_episodes
from dopamine_memento.training.setup import Setup, Stream

# From one frame and the raw reward that came with it to an action. It may have a `reset()`.
CallablePolicy = Callable[[np.ndarray, float], int]


def on_one_lane(policy: CallablePolicy, setup: Setup) -> PolicyFactory:
    """A launch first shows it the saved frames, and gives the start score as the first reward."""
    spec, shown = setup.game.spec, (setup.game.spec.frame_shape, setup.agent.stack_size)
    if isinstance(policy, TrainedPolicy) and (policy.spec.frame_shape, policy.stack_size) == shown:
        return policy.for_lanes

    def act(step: Step) -> np.ndarray:
        if step.is_last[0]:
            return np.zeros(1, int)
        *earlier, frame = step.observation[0]
        is_new = step.episode_step[0] == 0
        if is_new:
            getattr(policy, "reset", lambda: None)()
            for earlier_frame in earlier if np.any(earlier) else ():
                policy(earlier_frame, 0.0)
        action = policy(frame, float(step.score[0] if is_new else step.reward[0]))
        if np.ndim(action) or action not in range(spec.num_actions):
            raise UserError(f"The policy gave {action!r}; actions are 0 to {spec.num_actions - 1}.")
        return np.array([action], int)

    return lambda seed: act


def find_plateaus(
    policy: CallablePolicy,
    base_dir: str | Path,
    gin_files: Sequence[str | Path] = (),
    gin_bindings: Sequence[str] = (),
    num_episodes: int = plateaus.KEPT_EPISODES,
) -> pd.DataFrame:
    """Plays `policy`, and makes `base_dir` a parent for Memento runs with random weights.

    The gin files and bindings are those of the run to come. Returns a row for each episode.
    """
    if num_episodes < 1:
        raise UserError(f"num_episodes must be at least 1, not {num_episodes}.")
    directory, config = RunDirectory(base_dir), Config().extend(gin_files, gin_bindings)
    path = directory.path / FOUND_PLATEAUS
    directory.check_unclaimed()
    if path.exists() and "outside_policy" not in storage.load_tree(path):
        check_unclaimed(directory.path, [path])
    with config.active():
        setup = Setup()
        config.without("Memento").check_all_used()
        setup.check_environment(launches=True)
        with locked(directory.path), setup.open_training_envs(1) as envs:
            player, seed = on_one_lane(policy, setup), setup.seed(Stream.SCORING)
            episodes = play_episodes(envs, player, seed, [], num_episodes)
            score = float(np.mean([episode.score for episode in episodes]))
            parent = {"id": uuid.uuid4().hex, "game": setup.game.spec.game, "score": score}
            found = [vars(episode.plateau) for episode in episodes]
            storage.save_tree(path, {"outside_policy": parent, "snapshots": found}, compress=True)
    return pd.DataFrame(
        logs.episode_row("eval", 0, episode) | {"plateau_score": plateau["score"]}
        for episode, plateau in zip(episodes, found, strict=True)
    )
