"""The actions of an episode, in a form that a snapshot can hold without copying them."""

import numpy as np


class ActionHistory:
    """Only ever grows, so a view of it stays true however long the episode goes on."""

    def __init__(self, actions: np.ndarray) -> None:
        self._buffer = actions
        self._length = len(actions)

    def __len__(self) -> int:
        return self._length

    def append(self, action: int) -> None:
        if self._length == len(self._buffer):
            self._buffer = np.resize(self._buffer, 2 * self._length + 64)
        self._buffer[self._length] = action
        self._length += 1

    def view(self) -> np.ndarray:
        return self._buffer[: self._length]
