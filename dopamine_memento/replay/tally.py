"""Counts transitions by score, for the sampling dynamics of the paper's Figure 8."""

import collections
from collections.abc import Iterable

import numpy as np

_BLOCKS_PER_COUNT = 256


class ScoreTally:
    """Scores are kept to three significant digits, which bounds the logs of any game."""

    def __init__(self, pairs: Iterable[tuple[float, int]] = ()) -> None:
        self._counts = collections.Counter(dict(pairs))
        self._uncounted: list[np.ndarray] = []

    def add(self, scores: np.ndarray) -> None:
        self._uncounted.append(scores.ravel())
        if len(self._uncounted) >= _BLOCKS_PER_COUNT:
            self._count()

    def pairs(self) -> list[tuple[float, int]]:
        """Each score with its count, lowest first."""
        self._count()
        return sorted(self._counts.items())

    def _count(self) -> None:
        scores, counts = np.unique(np.concatenate([[], *self._uncounted]), return_counts=True)
        for score, count in zip(scores.tolist(), counts.tolist(), strict=True):
            self._counts[float(f"{score:.3g}")] += count
        self._uncounted = []
