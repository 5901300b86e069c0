"""The controls that tell a gain from Memento apart from more training or a lucky start."""

from collections.abc import Sequence

import numpy as np

from dopamine_memento.interfaces import Policy, Step
from dopamine_memento.training.evaluation import PolicyFactory


def relay(stages: Sequence[PolicyFactory], handover_scores: Sequence[float]) -> PolicyFactory:
    """Plays each stage until the score reaches the next one's start score, and never hands back."""

    def create_policy(seed: Sequence[int]) -> Policy:
        policies = [create([*seed, number]) for number, create in enumerate(stages, 1)]
        in_charge = np.zeros(1, int)

        def act(step: Step) -> np.ndarray:
            nonlocal in_charge
            before, in_charge = in_charge, np.where(step.episode_step == 0, 0, in_charge)
            for number, score in enumerate(handover_scores):
                in_charge += (in_charge == number) & (step.score >= score)
            # A recurrent stage takes over as it was launched: remembering nothing.
            step = step._replace(is_first=step.is_first | (in_charge != before))
            actions = np.zeros(len(in_charge), int)
            for number in np.unique(in_charge):
                actions = np.where(in_charge == number, policies[number](step), actions)
            return actions

        return act

    return create_policy
