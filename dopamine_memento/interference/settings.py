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
    """How the matrix is measured.

    Args:
        context_fn: From `Situations` to a number per transition. By default, the run's contexts.
        max_contexts: The most rows that the matrix has.
        merge_contexts: Whether neighbours join when there are too many, or too few large ones.
        min_transitions: A context with fewer training transitions is a gap.
        min_probes: So is one with fewer held-out transitions.
        held_out_share: The share of episodes on which losses are measured.
        num_probes: The most transitions on which a context's loss is measured.
        num_updates: The updates on each context.
        batch_size: The transitions in each.
        num_repeats: How often each row is measured, with other batches.
        trace_points: How often the losses are measured along a row's training.
        rollout_steps: The steps of fresh play, for agents that have no replay.
        dataset: An export or RL Unplugged's Atari data, in place of the run's own experience.
        dataset_steps: Its first episodes are read, up to this many steps.
    """

    context_fn: contexts.ContextFunction | None = None
    max_contexts: Annotated[int, Ge(2), Le(64)] = 8
    merge_contexts: bool = True
    min_transitions: Count = 256
    min_probes: Count = 64
    held_out_share: Annotated[float, Gt(0), Lt(1)] = 0.2
    num_probes: Count = 512
    num_updates: Annotated[int, Ge(1), Le(1_000_000)] = 2_000
    batch_size: BatchSize = 32
    num_repeats: Annotated[int, Ge(1), Le(100)] = 3
    trace_points: Annotated[int, Ge(1), Le(1000)] = 10
    rollout_steps: Count = 50_000
    dataset: str | None = None
    dataset_steps: Count = 1_000_000

    def __post_init__(self) -> None:
        if self.dataset is None:
            ignore("Interference", "dataset_steps", because="there is no Interference.dataset")
        else:
            ignore("Interference", "rollout_steps", because="the dataset takes the place of play")
