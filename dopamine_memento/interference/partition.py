"""Divides transitions into contexts, and their episodes into training and held-out ones."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dopamine_memento.interference.contexts import (
    Situations,
    name_of,
    quantile_floors,
    score_events,
)
from dopamine_memento.interference.settings import Interference
from dopamine_memento.interference.sources import Experience
from dopamine_memento.messages import UserError
from dopamine_memento.replay.ring import StepRing
from dopamine_memento.training.measuring import MatrixSettings

# Dense rewards give thousands of values; merging starts from this many quantiles of them.
_MAX_VALUES_TO_MERGE = 256
# Few episodes reach the rarest contexts, so the split that serves most contexts is chosen.
_SPLITS_TRIED = 20
# These suit a count of rewards in any game, however far the agent comes.
_DOUBLING_EDGES = (1, 2, 4, 8, 16, 32, 64)
_SITUATIONS_CHECKED = 100


class Context(NamedTuple):
    """`training` and `held_out` are positions among the experience's transitions."""

    label: str
    low: float
    high: float
    training: np.ndarray
    held_out: np.ndarray
    measurable: bool


class Partition(NamedTuple):
    contexts: list[Context]
    merged: bool = False
    values_left_out: int = 0

    def place_of(self, value: float) -> int | None:
        """The number of the context that holds a value, or that it lies just above."""
        if self.values_left_out and value > self.contexts[-1].high:
            return None
        return max((k for k, c in enumerate(self.contexts) if c.low <= value), default=None)


def with_fixed_contexts[Settings: MatrixSettings](
    settings: Settings, has_context: bool
) -> Settings:
    """Contexts that depend on no data, so that all measurements of a game compare.

    `has_context` says that the run has contexts of its own.
    """
    if not settings.edges:
        name = settings.context_fn and name_of(settings.context_fn)
        if name in ("score", "score_bins"):
            own = type(settings).__name__
            raise UserError(
                f"Fixed contexts of {name} need the scores that part them: bind {own}.edges."
            )
        function = settings.context_fn or (None if has_context else score_events)
        settings = dataclasses.replace(settings, context_fn=function, edges=_DOUBLING_EDGES)
    return settings


def check_contexts_are_fixed(settings: MatrixSettings) -> None:
    """Tries the context function on made-up steps, so that it fails before any training."""
    counts = np.arange(_SITUATIONS_CHECKED)
    situations = Situations(counts.astype(float), counts, counts.astype(float))
    alone = [values_of(situations.at(position), settings)[0] for position in counts.tolist()]
    if not np.allclose(alone, values_of(situations, settings)):
        raise UserError(
            f"Fixed contexts need a {type(settings).__name__}.context_fn that judges each "
            "transition alone, which quantiles do not."
        )


def values_of(situations: Situations, settings: MatrixSettings) -> np.ndarray:
    function = settings.context_fn
    values = np.asarray(function(situations) if function else situations.context)
    if (
        values.shape != situations.score.shape
        or values.dtype.kind not in "biuf"
        or not np.isfinite(values).all()
    ):
        name = type(settings).__name__
        raise UserError(f"{name}.context_fn must return one finite number per transition.")
    return values.astype(float)


def divide(experience: Experience, settings: MatrixSettings, rng: np.random.Generator) -> Partition:
    ring, ids = experience.ring, experience.ids
    if not len(ids):
        return Partition([])
    values = values_of(experience.situations(), settings)
    return partition(values, episode_numbers(ring, ids), settings, rng)


def episode_numbers(ring: StepRing, ids: np.ndarray) -> np.ndarray:
    """Numbers from 0, which two transitions share exactly if they share an episode."""
    held = ring.ids(ring.rows)
    begun = ring.read("is_first", held).reshape(-1, ring.num_lanes).cumsum(axis=0).ravel()
    keys = begun[ids - held[0]] * ring.num_lanes + ids % ring.num_lanes
    return np.unique(keys, return_inverse=True)[1]


def partition(
    values: np.ndarray, episodes: np.ndarray, settings: MatrixSettings, rng: np.random.Generator
) -> Partition:
    """Whole episodes are held out, since neighbouring transitions share frames."""
    if settings.edges:
        return _fixed(values, episodes, settings.edges, settings, rng)
    assert isinstance(settings, Interference)
    coarse = settings.merge_contexts and len(np.unique(values)) > _MAX_VALUES_TO_MERGE
    keys = quantile_floors(values, _MAX_VALUES_TO_MERGE) if coarse else values
    distinct, groups = np.unique(keys, return_inverse=True)
    held_out, edges = _split(
        groups, len(distinct), episodes, settings, rng, lambda x: _context_edges(x, settings)
    )
    contexts = []
    for start, stop in itertools.pairwise(edges):
        inside = (groups >= start) & (groups < stop)
        low, high = float(values[inside].min()), float(values[inside].max())
        label = f"{low:.10g}" + (f" to {high:.10g}" if high > low else "")
        contexts.append(Context(label, low, high, *_members(inside, held_out, settings)))
    merged = any(context.high > context.low for context in contexts)
    return Partition(contexts, merged, len(distinct) - edges[-1])


def _fixed(
    values: np.ndarray,
    episodes: np.ndarray,
    edges: Sequence[float],
    settings: MatrixSettings,
    rng: np.random.Generator,
) -> Partition:
    groups, count = np.searchsorted(edges, values, side="right"), len(edges) + 1
    held_out, _ = _split(groups, count, episodes, settings, rng, lambda _: [*range(count + 1)])
    labels = [f"[{low:.10g}, {high:.10g})" for low, high in itertools.pairwise(edges)]
    labels = [f"< {edges[0]:.10g}", *labels, f"≥ {edges[-1]:.10g}"]
    lows, highs = [-np.inf, *edges], np.nextafter([*edges, np.inf], -np.inf)
    return Partition(
        [
            Context(labels[k], lows[k], highs[k], *_members(groups == k, held_out, settings))
            for k in range(count)
        ]
    )


def _members(
    inside: np.ndarray, held_out: np.ndarray, settings: MatrixSettings
) -> tuple[np.ndarray, np.ndarray, bool]:
    training, probes = np.flatnonzero(inside & ~held_out), np.flatnonzero(inside & held_out)
    is_large = len(training) >= settings.min_transitions and len(probes) >= settings.min_probes
    return training, probes, is_large


def _split(
    groups: np.ndarray,
    num_groups: int,
    episodes: np.ndarray,
    settings: MatrixSettings,
    rng: np.random.Generator,
    join: Callable[[np.ndarray], list[int]],
) -> tuple[np.ndarray, list[int]]:
    """Which transitions are held out, and the edges that `join` then puts between the groups."""
    needed = np.array([settings.min_transitions, settings.min_probes])
    num_episodes = episodes.max() + 1

    def try_split() -> tuple[int, np.ndarray, list[int]]:
        count = max(1, round(settings.held_out_share * num_episodes))
        held_out = (rng.permutation(num_episodes) < count)[episodes]
        sizes = np.bincount(2 * groups + held_out, minlength=2 * num_groups).reshape(-1, 2)
        edges = join(sizes / needed)
        large = np.add.reduceat(sizes[: edges[-1]], edges[:-1]) >= needed
        return int(large.all(axis=1).sum()), held_out, edges

    return max((try_split() for _ in range(_SPLITS_TRIED)), key=lambda tried: tried[0])[1:]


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
