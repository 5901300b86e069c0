"""A fork's weights from a few moments near its end, as those of one moment score unsteadily."""

from collections.abc import Sequence
from pathlib import Path

import gin

from dopamine_memento.interfaces import Episode
from dopamine_memento.store.run_directory import RunDirectory
from dopamine_memento.store.weights import save_weights
from dopamine_memento.training.hooks import Hook
from dopamine_memento.training.training import Training

_SHARES_OF_THE_RUN = (0.7, 0.8, 0.9)


def late_weight_paths(directory: RunDirectory) -> list[Path]:
    return [directory.late_weights / f"{share:g}" for share in _SHARES_OF_THE_RUN]


@gin.configurable
class KeepLateWeights(Hook):
    """Keeps the network's parameters after 70%, 80% and 90% of a run."""

    def __init__(self) -> None:
        self.state = {"kept": 0}

    def start(self, run: Training) -> None:
        if run.steps == run.steps_before:  # The parent may have been a fork too.
            self.state = {"kept": 0}

    def after_round(self, run: Training, episodes: Sequence[Episode]) -> None:
        done = (run.steps - run.steps_before) / (run.last_step - run.steps_before)
        for number in range(self.state["kept"], sum(done >= x for x in _SHARES_OF_THE_RUN)):
            save_weights(late_weight_paths(run.directory)[number], run.agent.weights.params)
            self.state["kept"] = number + 1
