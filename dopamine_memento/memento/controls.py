"""The relay: the stages of an experiment, joined into one policy that plays whole games."""

from collections.abc import Sequence

import numpy as np

from dopamine_memento.interfaces import Episode, Policy, Step, VectorEnv
from dopamine_memento.training.evaluation import PolicyFactory, play_episodes


def _hand_over(in_charge: np.ndarray, step: Step, handover_scores: Sequence[float]) -> np.ndarray:
    """The stage that acts in each lane at `step`, given the one that acted before it."""
    in_charge = np.where(step.episode_step == 0, 0, in_charge)
    for number, score in enumerate(handover_scores):
        in_charge += (in_charge == number) & (step.score >= score)
    return in_charge


def relay(stages: Sequence[PolicyFactory], handover_scores: Sequence[float]) -> PolicyFactory:
    """Plays each stage until the score reaches the next one's start score, and never hands back."""

    def create_policy(seed: Sequence[int]) -> Policy:
        policies = [create([*seed, number]) for number, create in enumerate(stages, 1)]
        in_charge = np.zeros(1, int)

        def act(step: Step) -> np.ndarray:
            nonlocal in_charge
            before, in_charge = in_charge, _hand_over(in_charge, step, handover_scores)
            # A recurrent stage takes over as it was launched: remembering nothing.
            step = step._replace(is_first=step.is_first | (in_charge != before))
            actions = np.zeros(len(in_charge), int)
            for number in np.unique(in_charge):
                actions = np.where(in_charge == number, policies[number](step), actions)
            return actions

        return act

    return create_policy


def play_relay(
    envs: VectorEnv,
    stages: Sequence[PolicyFactory],
    handover_scores: Sequence[float],
    seed: Sequence[int],
    num_episodes: int,
) -> tuple[list[float], float]:
    """The returns of whole games, and the share of them in which the last stage got to act."""
    in_charge, handed_over = np.zeros(envs.num_lanes, int), 0

    def count(step: Step, finished: Sequence[Episode]) -> None:
        nonlocal in_charge, handed_over
        # Counting comes first: a score that is reached as the episode ends hands nothing over.
        handed_over += sum(int(in_charge[e.lane]) == len(handover_scores) for e in finished)
        in_charge = _hand_over(in_charge, step, handover_scores)

    episodes = play_episodes(envs, relay(stages, handover_scores), seed, [], num_episodes, count)
    return [episode.score for episode in episodes], handed_over / len(episodes)
