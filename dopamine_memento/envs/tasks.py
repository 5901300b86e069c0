"""Small Gymnasium tasks with known answers, for checking an agent in seconds."""

from typing import Any

import gin
import gymnasium
import numpy as np
from gymnasium import spaces

from dopamine_memento.interfaces import Count

_Transition = tuple[np.ndarray, float, bool, bool, dict[str, Any]]


class _Line(gymnasium.Env):
    """An agent with two actions, which walks along cells from the first."""

    def __init__(self, observation_size: int) -> None:
        self.observation_space = spaces.Box(0, 1, (observation_size,))
        self.action_space = spaces.Discrete(2)
        self._cell = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._cell = 0
        return self._observe(), {}

    def _observe(self) -> np.ndarray:
        raise NotImplementedError


@gin.configurable(module="tasks")
class Chain(_Line):
    """Action 1 moves on, and action 0 stays. Leaving the last of `length` cells pays 1 and ends it.

    So Q*(cell, 1) = γ^(length − 1 − cell), and Q*(cell, 0) is γ times that.
    """

    def __init__(self, length: Count = 4) -> None:
        super().__init__(length)
        self._length = length

    def step(self, action: int) -> _Transition:
        self._cell += int(action)
        done = self._cell == self._length
        return self._observe(), float(done), done, False, {}

    def _observe(self) -> np.ndarray:
        return (np.arange(self._length) == self._cell).astype(np.float32)


@gin.configurable(module="tasks")
class ConflictingCorridor(_Line):
    """Two halves that look the same and need opposite actions.

    The right action pays 1 and moves on; the wrong one ends the episode. No one policy that sees a
    single frame can be sure of more than `half_length`. Two in relay score twice that.
    """

    def __init__(self, half_length: Count = 4) -> None:
        super().__init__(half_length)
        self._half_length = half_length

    def step(self, action: int) -> _Transition:
        half, position = divmod(self._cell, self._half_length)
        right = bool(action == (half + position) % 2)
        self._cell += right
        done = not right or self._cell == 2 * self._half_length
        return self._observe(), float(right), done, False, {}

    def _observe(self) -> np.ndarray:
        return (np.arange(self._half_length) == self._cell % self._half_length).astype(np.float32)


@gin.configurable(module="tasks")
class Recall(_Line):
    """The first frame names an action, which pays 1 at the last of `length` steps.

    The frames between are blank, so a policy without memory scores ½.
    """

    def __init__(self, length: Count = 4) -> None:
        super().__init__(2)
        self._length = length
        self._cue = 0

    def step(self, action: int) -> _Transition:
        self._cell += 1
        done = self._cell == self._length
        return self._observe(), float(done and action == self._cue), done, False, {}

    def _observe(self) -> np.ndarray:
        if self._cell == 0:
            self._cue = int(self.np_random.integers(2))
        return (np.arange(2) == self._cue).astype(np.float32) * (self._cell == 0)
