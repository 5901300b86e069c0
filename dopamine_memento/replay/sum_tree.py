"""A sum tree with wide nodes, so that a few numpy calls serve hundreds of samples."""

import math

import numpy as np

_FAN_OUT = 16
# Summing this many afresh costs less than the NumPy calls of one more level.
_ROOT_FAN_OUT = 8192


class SumTree:
    """Each node is summed afresh from its children, so the tree depends on its leaves alone."""

    def __init__(self, size: int) -> None:
        # Leaves first. Each level is [nodes of the level above, fan-out].
        self._levels: list[np.ndarray] = []
        while not self._levels or size > _ROOT_FAN_OUT:
            size = math.ceil(size / _FAN_OUT)
            self._levels.append(np.zeros((size, _FAN_OUT)))
        self._top = np.zeros(size)  # The root's children.
        # Running sums within each node, which begin at 0. They wait until they are needed.
        self._bounds = [np.zeros((len(level), _FAN_OUT + 1)) for level in self._levels]
        self._top_bounds = np.zeros(size + 1)
        self._is_stale = np.zeros(len(self._levels[0]), bool)

    @property
    def leaves(self) -> np.ndarray:
        return self._levels[0].reshape(-1)

    @property
    def total(self) -> float:
        self._refresh()
        return float(self._top_bounds[-1])

    def set(self, indices: np.ndarray, values: np.ndarray | float) -> None:
        self.leaves[indices] = values
        self._is_stale[indices // _FAN_OUT] = True

    def find(self, fractions: np.ndarray) -> np.ndarray:
        """The leaves at the given fractions of the total. Never a leaf whose value is zero."""
        total = self.total
        # Rounding must not carry a sample past a node's last non-empty child.
        remaining = np.minimum(fractions.reshape(-1) * total, np.nextafter(total, 0))
        nodes = self._top_bounds[1:].searchsorted(remaining, side="right")
        remaining -= self._top_bounds[nodes]
        rows = np.arange(0, len(nodes) * (_FAN_OUT + 1), _FAN_OUT + 1)
        for level in reversed(self._bounds):
            bounds = level.take(nodes, axis=0)
            remaining = np.minimum(remaining, np.nextafter(bounds[:, -1], 0))
            children = (bounds > remaining[:, None]).argmax(axis=1) - 1
            remaining -= bounds.take(rows + children)
            nodes = nodes * _FAN_OUT + children
        return nodes.reshape(fractions.shape)

    def _refresh(self) -> None:
        (nodes,) = self._is_stale.nonzero()
        if not len(nodes):
            return
        self._is_stale[nodes] = False
        for level, bounds, above in zip(
            self._levels, self._bounds, [*self._levels[1:], self._top], strict=True
        ):
            bounds[nodes, 1:] = sums = level.take(nodes, axis=0).cumsum(axis=1)
            above.reshape(-1)[nodes] = sums[:, -1]
            if above is not self._top:
                (nodes,) = np.bincount(nodes // _FAN_OUT).nonzero()
        self._top.cumsum(out=self._top_bounds[1:])
