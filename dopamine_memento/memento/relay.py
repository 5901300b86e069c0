"""The relay: the stages of an experiment, joined into one policy that plays whole games."""

import math
from collections.abc import Sequence

import numpy as np

from dopamine_memento.envs.pool import EnvPool
from dopamine_memento.interfaces import Episode, State, Step
from dopamine_memento.training.evaluation import PolicyFactory, play_episodes


def handover_of(origin: State) -> float:
    """The context at which a stage takes over, from its manifest; -∞ if that is at once."""
    handover = origin.get("handover", origin["start_score"] or None)  # Format 1 knew only scores.
    return -math.inf if handover is None else handover


class Relay:
    """Plays each stage until the context reaches the next one's hand-over. It never hands back."""

    def __init__(
        self, stages: Sequence[PolicyFactory], handovers: Sequence[float], seed: Sequence[int]
    ) -> None:
        self.policies = [create([*seed, number]) for number, create in enumerate(stages, 1)]
        self.in_charge = np.zeros(1, int)  # The stage that last acted in each lane.
        self._handovers = handovers

    def __call__(self, step: Step) -> np.ndarray:
        before, self.in_charge = self.in_charge, np.where(step.episode_step == 0, 0, self.in_charge)
        for number, context in enumerate(self._handovers):
            self.in_charge += (self.in_charge == number) & (step.context >= context)
        # A recurrent stage takes over as it was launched: remembering nothing.
        step = step._replace(is_first=step.is_first | (self.in_charge != before))
        actions = np.zeros(len(self.in_charge), int)
        for number in np.unique(self.in_charge):
            actions = np.where(self.in_charge == number, self.policies[number](step), actions)
        return actions


def play_relay(
    envs: EnvPool,
    stages: Sequence[PolicyFactory],
    handovers: Sequence[float],
    seed: Sequence[int],
    num_episodes: int,
) -> tuple[list[float], float]:
    """The returns of whole games, and the share of them in which the last stage got to act."""
    relay, last_stages = Relay(stages, handovers, [*seed, 1]), list[int]()

    def note(step: Step, finished: Sequence[Episode]) -> None:
        last_stages.extend(relay.in_charge[episode.lane] for episode in finished)

    episodes = play_episodes(envs, lambda _: relay, seed, [], num_episodes, note)
    return [episode.score for episode in episodes], last_stages.count(len(handovers)) / num_episodes
