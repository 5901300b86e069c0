"""Means of a learner's statistics over an iteration."""

from collections.abc import Mapping

import numpy as np

from dopamine_memento.interfaces import State
from dopamine_memento.messages import UserError


class Averages:
    def __init__(self) -> None:
        self._totals: dict[str, tuple[float, int]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._totals

    def add(self, statistics: Mapping[str, np.ndarray | float]) -> None:
        for name, values in statistics.items():
            total, count = self._totals.get(name, (0.0, 0))
            total += float(np.sum(values, dtype=np.float64))
            if not np.isfinite(total):
                raise UserError(
                    f"Training diverged: the {name} is {total}. The last checkpoint is unharmed."
                )
            self._totals[name] = (total, count + np.size(values))

    def pop(self) -> dict[str, float]:
        totals, self._totals = self._totals, {}
        return {name: total / count for name, (total, count) in sorted(totals.items())}

    def get_state(self) -> State:
        return dict(self._totals)

    def set_state(self, state: State) -> None:
        self._totals = dict(state)
