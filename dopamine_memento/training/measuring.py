"""The settings of measurements. The `interference` package carries them out."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import gin
import numpy as np
from annotated_types import Ge, Gt, Le, Len, Lt

from dopamine_memento.interfaces import BatchSize, Count, SmallCount
from dopamine_memento.messages import UserError

Updates = Annotated[int, Ge(1), Le(1_000_000)]


@dataclasses.dataclass(frozen=True)
class MatrixSettings:
    """What any measurement of the matrix needs.

    Args:
        context_fn: From `Situations` to a number per transition. By default, the run's contexts.
        edges: Rising numbers, each of which begins a context. All that is lower is one more.
        min_transitions: A context with fewer training transitions is a gap.
        min_probes: So is one with fewer held-out transitions.
        held_out_share: The share of episodes on which losses are measured.
        num_probes: The most transitions on which a context's loss is measured.
        num_updates: The updates on each context.
        batch_size: The transitions in each.
        num_repeats: How often each row is measured, with other batches.
        rollout_steps: The steps of fresh play, where there is no replay.
    """

    context_fn: Callable[[Any], np.ndarray] | None = None
    edges: Annotated[Sequence[float], Len(1, 63)] | None = None
    min_transitions: Count = 256
    min_probes: Count = 64
    held_out_share: Annotated[float, Gt(0), Lt(1)] = 0.2
    num_probes: Count = 512
    num_updates: Updates = 2_000
    batch_size: BatchSize = 32
    num_repeats: Annotated[int, Ge(1), Le(100)] = 3
    rollout_steps: Count = 50_000

    def __post_init__(self) -> None:
        if any(low >= high for low, high in itertools.pairwise(self.edges or ())):
            raise UserError(f"{type(self).__name__}.edges must rise, unlike {self.edges}.")


@gin.configurable
@dataclasses.dataclass(frozen=True)
class Probes(MatrixSettings):
    """Binding this measures a run as it trains, and changes nothing in it.

    Args:
        period_iterations: The iterations between measurements. By default, they are far enough
            apart to add under a tenth to the run's time.
        num_states: The states on which churn, dormant units and feature rank are measured.
    """

    num_probes: Count = 256
    num_updates: Updates = 50
    num_repeats: Annotated[int, Ge(1), Le(100)] = 1
    rollout_steps: Count = 16_000
    period_iterations: Count | None = None
    num_states: SmallCount = 1_024
