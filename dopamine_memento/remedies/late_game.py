"""The remedies for the late part of a game: more practice of it, and weights of its own."""

import math
from collections.abc import Sequence

import numpy as np

from dopamine_memento import devices
from dopamine_memento.interfaces import Episode, Snapshot, State
from dopamine_memento.memento.plateaus import PlateauKeeper, from_state
from dopamine_memento.messages import UserError, say
from dopamine_memento.networks import wrappers
from dopamine_memento.remedies.remedy import Remedy
from dopamine_memento.training.setup import Setup
from dopamine_memento.training.training import Training

_ARCHIVE_SIZE = 128
# Sending the archive to the lanes has a cost, so it waits until this share of it is new.
_NEW_SHARE = 0.25
_LEAST_SHARE_OF_A_COPY = 0.05


class Practice(Remedy):
    """A plateau often lies just before a death that cannot be avoided; late states are earlier."""

    def __init__(self, setup: Setup, plateaus: PlateauKeeper) -> None:
        super().__init__(setup, plateaus)
        lanes = setup.runner.num_envs
        if lanes < 2:
            raise UserError("Remedies.practice needs Runner.num_envs to be at least 2.")
        count = min(max(round(self.settings.practice_share * lanes), 1), lanes - 1)
        self._lanes = [number * lanes // count for number in range(count)]  # Across the workers.

    def begin(self, run: Training) -> State:
        traces = [plateau.score_trace for plateau in from_state(self.plateaus.state)]
        lengths = [trace[-1, 0] - trace[0, 0] for trace in traces if trace is not None]
        period = min(self.settings.late_steps, np.median(lengths) // 4 if lengths else np.inf)
        return {"period": max(1, int(period)), "archive": [], "new": []}

    def start(self, run: Training) -> None:
        run.envs.keep_late_states(self.state["period"])

    def after_round(self, run: Training, episodes: Sequence[Episode]) -> None:
        state = self.state
        state["new"] += [episode.late_state for episode in episodes if episode.late_state]
        if len(state["new"]) > _NEW_SHARE * len(state["archive"]):
            state["archive"], state["new"] = (state["archive"] + state["new"])[-_ARCHIVE_SIZE:], []
            run.set_start_states(state["archive"], lanes=self._lanes)


def handover_range(contexts: np.ndarray) -> list[float]:
    """A hand-over above the first, and up to the second, leaves enough steps on either side."""
    ordered, least = np.sort(contexts), math.ceil(_LEAST_SHARE_OF_A_COPY * len(contexts))
    return [float(ordered[least - 1]), float(ordered[-least])]


def choose_handover(contexts: np.ndarray, plateaus: Sequence[Snapshot]) -> float | None:
    """The usable context that is nearest to the plateaus' median."""
    low, high = handover_range(contexts)
    usable = np.unique(contexts[(low < contexts) & (contexts <= high)])
    if not len(usable):
        return None
    wanted = np.median([plateau.context for plateau in plateaus] or contexts)
    return float(usable[np.abs(usable - wanted).argmin()])


class Split(Remedy):
    changes_the_update = True

    def __init__(self, setup: Setup, plateaus: PlateauKeeper) -> None:
        super().__init__(setup, plateaus)
        self._model = wrappers.find(self.agent.model, wrappers.SplitWeights)
        self._has_waited = False

    def wait(self) -> None:
        self._model.is_in_use = self._model.has_begun(self.agent.weights.params)  # A parent's may.

    def begin(self, run: Training) -> State | None:
        agent, handover = self.agent, self.settings.handover
        if self._model.has_begun(agent.weights.params):
            return {}
        if handover is None:
            contexts = agent.experience.read("context", agent.experience.ids(agent.experience.rows))
            handover = choose_handover(contexts, from_state(self.plateaus.state))
        if handover is None:
            if not self._has_waited:
                say("Remedies.split waits for a second context. See Runner.context_fn.")
            self._has_waited = True
            return None
        say(f"The contexts from {handover:g} on now have their own copy of the weights.")
        agent.weights = devices.copy(self._model.begin(agent.weights, np.float32(handover)))
        return {}

    def start(self, run: Training) -> None:
        self._model.is_in_use = True
