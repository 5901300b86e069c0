"""Divides transitions into contexts, and their episodes into training and held-out ones."""

import itertools
from typing import NamedTuple

import numpy as np

from dopamine_memento.interference.contexts import quantile_floors
from dopamine_memento.interference.settings import Interference
from dopamine_memento.replay.ring import StepRing

# Dense rewards give thousands of values; merging starts from this many quantiles of them.
_MAX_VALUES_TO_MERGE = 256
# Few episodes reach the rarest contexts, so the split that serves most contexts is chosen.
_SPLITS_TRIED = 20


class Context(NamedTuple):
    """`training` and `held_out` are positions among the experience's transitions."""

    low: float
    high: float
    training: np.ndarray
    held_out: np.ndarray
    measurable: bool

    @property
    def label(self) -> str:
        return f"{self.low:.10g}" + (f" to {self.high:.10g}" if self.high > self.low else "")


class Partition(NamedTuple):
    contexts: list[Context]
    merged: bool
    values_left_out: int


def episode_numbers(ring: StepRing, ids: np.ndarray) -> np.ndarray:
    """Numbers from 0, which two transitions share exactly if they share an episode."""
    held = ring.ids(ring.rows)
    begun = ring.read("is_first", held).reshape(-1, ring.num_lanes).cumsum(axis=0).ravel()
    keys = begun[ids - held[0]] * ring.num_lanes + ids % ring.num_lanes
    return np.unique(keys, return_inverse=True)[1]


def partition(
    values: np.ndarray, episodes: np.ndarray, settings: Interference, rng: np.random.Generator
) -> Partition:
    """Whole episodes are held out, since neighbouring transitions share frames."""
    coarse = settings.merge_contexts and len(np.unique(values)) > _MAX_VALUES_TO_MERGE
    keys = quantile_floors(values, _MAX_VALUES_TO_MERGE) if coarse else values
    distinct, groups = np.unique(keys, return_inverse=True)
    needed = np.array([settings.min_transitions, settings.min_probes])
    num_episodes = episodes.max() + 1

    def try_split() -> tuple[int, np.ndarray, list[int]]:
        count = max(1, round(settings.held_out_share * num_episodes))
        held_out = (rng.permutation(num_episodes) < count)[episodes]
        sizes = np.bincount(2 * groups + held_out, minlength=2 * len(distinct)).reshape(-1, 2)
        edges = _context_edges(sizes / needed, settings)
        large = np.add.reduceat(sizes[: edges[-1]], edges[:-1]) >= needed
        return int(large.all(axis=1).sum()), held_out, edges

    _, held_out, edges = max((try_split() for _ in range(_SPLITS_TRIED)), key=lambda t: t[0])
    contexts = []
    for start, stop in itertools.pairwise(edges):
        inside = (groups >= start) & (groups < stop)
        training, probes = np.flatnonzero(inside & ~held_out), np.flatnonzero(inside & held_out)
        measurable = bool((np.array([len(training), len(probes)]) >= needed).all())
        low, high = float(values[inside].min()), float(values[inside].max())
        contexts.append(Context(low, high, training, probes, measurable))
    merged = any(context.high > context.low for context in contexts)
    return Partition(contexts, merged, len(distinct) - edges[-1])


def _context_edges(sizes: np.ndarray, settings: Interference) -> list[int]:
    """Context k is groups `edges[k]` up to `edges[k + 1]`.

    `sizes` is [groups, 2]: training and held-out transitions, as multiples of what is needed.
    """
    edges = list(range(len(sizes) + 1))
    gives_a_matrix = len(sizes) <= settings.max_contexts and (sizes.min(axis=1) >= 1).sum() >= 2
    if gives_a_matrix or not settings.merge_contexts:
        return edges[: settings.max_contexts + 1]
    while len(edges) > 3:
        joined = np.add.reduceat(sizes, edges[:-1]).min(axis=1)
        smallest = int(joined.argmin())
        if len(joined) <= settings.max_contexts and joined[smallest] >= 1:
            break
        left, right = np.pad(joined, 1, constant_values=np.inf)[[smallest, smallest + 2]]
        del edges[smallest if left <= right else smallest + 1]
    return edges
