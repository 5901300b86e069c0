"""Chooses among augmentations by their upper confidence bounds (Raileanu et al. 2021)."""

import math
import statistics

from dopamine_memento.interfaces import Stateful


class Bandit(Stateful):
    """Picks the highest Q + c √(log t / N). As in the paper, Q starts at 0, and N and t at 1."""

    saved = ("arm", "_pulls", "_returns")

    def __init__(self, num_arms: int, exploration: float, window: int) -> None:
        self.arm: int | None = None  # The last one chosen.
        self._exploration = exploration
        self._window = window
        self._pulls = [0] * num_arms
        self._returns: list[list[float]] = [[] for _ in range(num_arms)]

    def choose(self, mean_return: float) -> int:
        """`mean_return` is of the rollout since the last choice, which gets the credit."""
        if self.arm is not None:
            self._pulls[self.arm] += 1
            self._returns[self.arm] = [*self._returns[self.arm], mean_return][-self._window :]
        self.arm = max(range(len(self._pulls)), key=self.upper_bound)
        return self.arm

    def upper_bound(self, arm: int) -> float:
        bonus = math.sqrt(math.log(1 + sum(self._pulls)) / (1 + self._pulls[arm]))
        return statistics.fmean(self._returns[arm] or [0]) + self._exploration * bonus

    def shares(self) -> dict[str, float]:
        """For the logs, which average it over an iteration."""
        return {f"arm_{arm}_share": float(arm == self.arm) for arm in range(len(self._pulls))}
