"""Context functions: each gives every transition a number, and equal numbers form a context."""

from collections.abc import Callable
from typing import NamedTuple, Self

import gin
import numpy as np

from dopamine_memento.interfaces import Positive, SmallCount


class Situations(NamedTuple):
    """The first state of each transition, before its reward."""

    score: np.ndarray
    score_events: np.ndarray
    context: np.ndarray | None = None  # The score, or the value of `Runner.context_fn`.

    def at(self, position: int) -> Self:
        return type(self)(*(np.asarray(field)[[position]] for field in self))


def name_of(function: Callable[..., object] | None) -> str:
    """What a measurement calls its contexts."""
    return getattr(function, "__name__", "context") if function else "score"


@gin.configurable(module="contexts")
def score(situations: Situations) -> np.ndarray:
    """The paper's contexts."""
    return situations.score


@gin.configurable(module="contexts")
def score_events(situations: Situations) -> np.ndarray:
    """The count of non-zero rewards, for games whose score revisits values, such as Pong."""
    return situations.score_events


@gin.configurable(module="contexts", allowlist=["width"])
def score_bins(situations: Situations, width: Positive = 100) -> np.ndarray:
    """Bins of `width` points, each named by its lower edge."""
    return np.floor(situations.score / width) * width


@gin.configurable(module="contexts", allowlist=["count"])
def score_quantiles(situations: Situations, count: SmallCount = 8) -> np.ndarray:
    """`count` ranges of scores, with about as many transitions each."""
    return quantile_floors(situations.score, count)


def quantile_floors(values: np.ndarray, count: int) -> np.ndarray:
    """Replaces each value by the lowest in its quantile. Equal values stay together."""
    edges = np.unique(np.quantile(values, np.arange(count) / count, method="higher"))
    return edges[np.searchsorted(edges, values, side="right") - 1]
