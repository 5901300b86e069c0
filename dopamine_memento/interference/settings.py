"""The settings of an interference measurement."""

import dataclasses
from typing import Annotated

import gin
from annotated_types import Ge, Gt, Le, Lt

from dopamine_memento.interfaces import BatchSize, Count
from dopamine_memento.interference import contexts
from dopamine_memento.messages import ignore


@gin.configurable
@dataclasses.dataclass(frozen=True)
class Interference:
    context_fn: contexts.ContextFunction = contexts.score
    max_contexts: Annotated[int, Ge(2), Le(64)] = 8
    # Whether neighbouring contexts are joined when there are too many, or too few large ones.
    merge_contexts: bool = True
    # A context with fewer training transitions, or fewer held-out ones, is left as a gap.
    min_transitions: Count = 256
    min_probes: Count = 64
    held_out_share: Annotated[float, Gt(0), Lt(1)] = 0.2  # Of episodes.
    num_probes: Count = 512  # Transitions on which each context's loss is measured, at most.
    num_updates: Annotated[int, Ge(1), Le(1_000_000)] = 2_000
    batch_size: BatchSize = 32
    num_repeats: Annotated[int, Ge(1), Le(100)] = 3
    trace_points: Annotated[int, Ge(1), Le(1000)] = 10
    rollout_steps: Count = 50_000  # Of fresh play, for agents that have no replay.
    # An export or RL Unplugged's Atari data, to use in place of the run's own experience.
    dataset: str | None = None
    dataset_steps: Count = 1_000_000  # Its first episodes are read, up to this many steps.

    def __post_init__(self) -> None:
        if self.dataset is None:
            ignore("Interference", "dataset_steps", because="there is no Interference.dataset")
        else:
            ignore("Interference", "rollout_steps", because="the dataset takes the place of play")
