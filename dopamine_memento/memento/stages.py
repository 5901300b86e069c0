"""How many Memento stages an experiment has, and how they are scored."""

import dataclasses
from collections.abc import Sequence

import gin

from dopamine_memento.interfaces import Count
from dopamine_memento.messages import UserError


@gin.configurable
@dataclasses.dataclass(frozen=True)
class Experiment:
    """What follows the parent.

    Args:
        memento_iterations: The length of Memento, by default the parent's. A list chains stages.
        num_episodes: The fresh episodes on which each agent and control is scored.
        measure_interference: Whether the parent's matrix is measured.
    """

    memento_iterations: Count | Sequence[Count] | None = None
    num_episodes: Count = 100
    measure_interference: bool = True

    def stage_lengths(self, parent_iterations: int) -> Sequence[int]:
        lengths = parent_iterations if self.memento_iterations is None else self.memento_iterations
        if not lengths:
            raise UserError("Experiment.memento_iterations is empty: it needs at least one stage.")
        return [lengths] if isinstance(lengths, int) else lengths
