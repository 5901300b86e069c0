"""Interference in score, from the returns that a measurement holds."""

from typing import NamedTuple

import numpy as np

from dopamine_memento.interfaces import State
from dopamine_memento.reports import statistics
from dopamine_memento.reports.statistics import Estimate


def score_changes(measured: State) -> np.ndarray:
    """[trained, played from]: the mean change in the points won. NaN is a gap."""
    count = len(measured["contexts"])
    if not (scores := measured.get("scores")):
        return np.full((count, count), np.nan)
    return (np.array(scores["after"], float) - np.array(scores["before"], float)).mean(axis=-1)


class OtherContexts(NamedTuple):
    """Points won from the contexts that a copy did not train on, averaged for each episode.

    Episodes share nothing, whereas the entries of one episode share their starts and noise.
    """

    before: np.ndarray
    after: np.ndarray
    control: np.ndarray
    play_steps: int

    @property
    def is_uniform(self) -> bool:
        """Whether all episodes changed alike, as in a game without noise."""
        return len(self.before) > 1 and not np.ptp(self.after - self.before)

    @property
    def change(self) -> Estimate:
        return statistics.mean(self.after - self.before)

    @property
    def change_by_control(self) -> Estimate:
        return statistics.mean(self.control - self.before)

    @property
    def over_control(self) -> Estimate:
        return statistics.mean(self.after - self.control)


def other_contexts(measured: State) -> OtherContexts | None:
    is_other = np.isfinite(score_changes(measured)) & ~np.eye(len(measured["contexts"]), dtype=bool)
    if not is_other.any():
        return None
    scores, (rows, columns) = measured["scores"], np.nonzero(is_other)
    before, after, control = (np.array(scores[x], float) for x in ("before", "after", "control"))
    before, after, control = np.mean([before[columns], after[rows, columns], control[columns]], 1)
    return OtherContexts(before, after, control, scores["play_steps"])
